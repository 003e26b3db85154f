"""Sends one event to one webhook, once."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial

import aiohttp

from outbox.endpoints.faults import cannot_open_secrets
from outbox.endpoints.webhook.connections import AddressRefused, Connections, Response
from outbox.endpoints.webhook.replies import (
    PROXY_LOGIN_REFUSED,
    answered,
    excerpt_of,
    status_of_unreadable,
    unanswered,
    with_certificate_hint,
)
from outbox.endpoints.webhook.request import USER_AGENT, Address, RequestTemplate, credentials_in
from outbox.endpoints.webhook.tls import own_context
from outbox.model.customer_errors import NO_TOKEN
from outbox.model.customers import headers_for_staff
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.names import EVERY_TENANT
from outbox.model.reply import MAX_EXCERPT, Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings

# The status decides the outcome, so a slow body is not worth a slot for long.
BODY_WAIT_SECONDS = 1.0
MAX_CACHED_ENDPOINTS = 20_000


class WebhookSender:
    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._box = box
        self._allow_networks = settings.allow_networks
        self._ca_file = settings.ca_file
        self._timeout = settings.request_timeout
        self._loop = asyncio.get_running_loop()
        self._connections = Connections(settings)
        self._templates = lru_cache(MAX_CACHED_ENDPOINTS)(self._prepare)
        self._tls_thread = ThreadPoolExecutor(1, "outbox-tls")

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        try:
            template = self._templates(endpoint.id, endpoint.sealed or b"")
        except Exception as error:
            return cannot_open_secrets(error)
        if endpoint.tenant == EVERY_TENANT:
            event = replace(event, headers=headers_for_staff(event))
        seconds = endpoint.timeout or self._timeout
        deadline = self._loop.time() + seconds
        timeout = asyncio.timeout_at(deadline)
        redact, token, response = template.redact.also(*credentials_in(event.headers)), None, None
        try:
            async with timeout:
                headers = template.headers(event, now.timestamp())
                if template.tokens:
                    token = await template.tokens.get(partial(self._ask_token, template), seconds)
                    headers["Authorization"] = f"Bearer {token}"
                    redact = redact.also(token)
                response = await self._request(
                    template, template.method, template.address, event.body, headers
                )
        except Exception as error:
            lacks_token = template.tokens is not None and token is None
            failure = Reply(Outcome.FAILED, f"timed out after {seconds:g}s")
            if not timeout.expired() and type(error) is not TimeoutError:
                masks = template.redact_login if lacks_token else redact
                failure = unanswered(error, masks, self._connections.proxy)
            if lacks_token:
                return replace(failure, summary=NO_TOKEN + failure.summary)
            if not (status := status_of_unreadable(error)):
                is_untried = template.address.origin.scheme == "https" and not template.has_answered
                return with_certificate_hint(failure) if is_untried else failure
        template.has_answered = True
        excerpt = ""
        if response is not None:
            status = response.status
            try:
                body = await self._read_start(response.content, deadline)
                excerpt = excerpt_of(body, response.content.is_eof(), redact)
            finally:
                response.close()
        if status == 407 and self._connections.proxy and template.address.origin.scheme == "http":
            return PROXY_LOGIN_REFUSED
        if status in endpoint.success_statuses:
            return Reply(Outcome.SUCCEEDED, f"HTTP {status}", "", status, excerpt)
        if template.tokens and token:
            template.tokens.note_answer(token, status)
        return answered(status, response.headers if response else {}, excerpt, now, redact)

    async def close(self) -> None:
        self._tls_thread.shutdown(wait=False, cancel_futures=True)
        await self._connections.close()

    def _prepare(self, id_: str, sealed: bytes) -> RequestTemplate:
        """All that shapes a request is sealed, so a changed endpoint gets a new template."""
        return RequestTemplate(id_, self._box.open(id_, sealed), self._allow_networks)

    async def _ask_token(
        self, template: RequestTemplate, form: bytes, headers: Mapping[str, str]
    ) -> Response:
        headers = {"User-Agent": USER_AGENT, **headers}
        return await self._request(template, "POST", template.token_address, form, headers)

    async def _request(
        self,
        template: RequestTemplate,
        method: str,
        address: Address,
        body: bytes,
        headers: Mapping[str, str],
    ) -> Response:
        if address.refusal:
            raise AddressRefused(address.refusal)
        if self._connections.proxy and address.name:
            await self._connections.check_name(address.name)
        context = None
        if tls := template.tls:
            pems = (tls.get(part, "") for part in ("ca", "clientCert", "clientKey"))
            context = await self._loop.run_in_executor(
                self._tls_thread, own_context, self._ca_file, *pems
            )
        return await self._connections.request(
            method, address.origin, address.target, body, headers, context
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
