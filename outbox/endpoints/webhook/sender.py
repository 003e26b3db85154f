"""Sends one event to one webhook, once."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from outbox.endpoints.cache import EndpointCache
from outbox.endpoints.faults import unopened
from outbox.endpoints.kinds import open_target
from outbox.endpoints.webhook.connections import AddressRefused, Connections
from outbox.endpoints.webhook.replies import (
    PROXY_LOGIN_REFUSED,
    answered,
    excerpt_of,
    unanswered,
)
from outbox.endpoints.webhook.request import RequestTemplate
from outbox.endpoints.webhook.spec import read_webhook
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import MAX_EXCERPT, Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings

# The status decides the outcome, so a slow body is not worth a slot for long.
BODY_WAIT_SECONDS = 1.0


class WebhookSender:
    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._box = box
        self._allow_networks = settings.allow_networks
        self._timeout = settings.request_timeout
        self._loop = asyncio.get_running_loop()
        self._connections = Connections(settings)
        self._templates = EndpointCache(self._prepare)

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        try:
            template = self._templates.get(endpoint)
        except Exception as error:
            return unopened(error)
        if now.tzinfo is None:
            now = now.replace(tzinfo=UTC)
        deadline = self._loop.time() + self._timeout
        timeout = asyncio.timeout_at(deadline)
        try:
            async with timeout:
                response = await self._request(template, event, now)
        except Exception as error:
            if timeout.expired():
                return Reply(Outcome.FAILED, f"timed out after {self._timeout:g}s")
            return unanswered(error, template.redact, self._connections.proxy)
        try:
            body = await self._read_start(response.content, deadline)
            excerpt = excerpt_of(body, response.content.is_eof(), template.redact)
        finally:
            # A response that was read to its end has already given its connection back.
            response.close()
        if response.status == 407 and self._connections.proxy and template.url.scheme == "http":
            return PROXY_LOGIN_REFUSED
        return answered(response.status, response.headers, excerpt, now, template.redact)

    async def close(self) -> None:
        await self._connections.close()

    def _prepare(self, endpoint: Endpoint) -> RequestTemplate:
        webhook = read_webhook(open_target(endpoint, self._box))
        return RequestTemplate(endpoint.id, webhook, self._allow_networks)

    async def _request(
        self, template: RequestTemplate, event: Event, now: datetime
    ) -> aiohttp.ClientResponse:
        if template.refusal:
            raise AddressRefused(template.refusal)
        if self._connections.proxy and template.name:
            await self._connections.check_name(template.name)
        return await self._connections.session.request(
            template.method,
            template.url,
            data=event.body,
            headers=template.headers(event, now.timestamp()),
            allow_redirects=False,
        )

    async def _read_start(self, content: aiohttp.StreamReader, deadline: float) -> bytes:
        """As much of the body as arrives in time. Trouble here does not undo the status."""
        body = b""
        with suppress(Exception):
            if content.is_eof():
                return content.read_nowait()
            async with asyncio.timeout_at(min(deadline, self._loop.time() + BODY_WAIT_SECONDS)):
                while len(body) <= MAX_EXCERPT and (chunk := await content.readany()):
                    body += chunk
        return body
