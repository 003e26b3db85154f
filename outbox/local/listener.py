"""Forwards a pull endpoint's messages to a URL, with the sender that workers use for webhooks."""

import asyncio
import base64
import hmac
import json
import logging
import secrets
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from pydantic import TypeAdapter
from pymongo.errors import ConnectionFailure

from outbox.endpoints.webhook.sender import WebhookSender
from outbox.endpoints.webhook.spec import webhook_target
from outbox.errors import InvalidInput, OutboxError
from outbox.logs import describe
from outbox.manage.consumer import Consumer
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.message import Message, ReceivedMessage
from outbox.model.reply import MAX_ERROR, Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.threads import DaemonThreads

log = logging.getLogger(__name__)

_WAIT = 2  # A wait that was interrupted may still take messages, so it is short.
_ANSWER_SECONDS = 15


class ServerAway(OutboxError):
    """The server did not answer, or asked for patience."""


class RemoteConsumer:
    """The calls of `Consumer`, made through the HTTP API."""

    def __init__(self, server: str, name: str, secret: str) -> None:
        if not server.startswith(("http://", "https://")):
            raise InvalidInput("the server must be a URL, such as https://outbox.example.com")
        if not (secret.isascii() and secret.isprintable()):
            raise InvalidInput("that is no pull endpoint's secret: it starts with obp_")
        self._url = f"{server.rstrip('/').removesuffix('/api/v1')}/api/v1/endpoints/{quote(name)}"
        self._secret = secret

    def receive(self, *, wait: float) -> list[ReceivedMessage]:
        answer = self._post("receive", wait=wait)
        return TypeAdapter(list[ReceivedMessage]).validate_python(answer["messages"])

    def ack(self, receipts: Iterable[str]) -> object:
        return self._post("ack", receipts=list(receipts))

    def nack(self, receipts: Iterable[str], *, error: str) -> object:
        return self._post("nack", receipts=list(receipts), error=error)

    def _post(self, route: str, **body: object) -> Any:
        request = Request(f"{self._url}/{route}", json.dumps(body).encode())
        request.add_unredirected_header("Authorization", f"Bearer {self._secret}")
        try:
            with urlopen(request, timeout=_WAIT + _ANSWER_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            kind = ServerAway if error.code == 429 or error.code >= 500 else InvalidInput
            is_ours = error.headers.get_content_type() == "application/problem+json"
            detail = json.load(error)["detail"] if is_ours else "check --server"
            raise kind(f"the server answered {error.code}: {detail}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise ServerAway(f"cannot use the server ({error}): check --server") from None


def signing_secret(pull_secret: str) -> str:
    """Derive a secret that is the same in each run, so that the receiver is set up once."""
    key = hmac.digest(pull_secret.encode(), b"outbox listen", "sha256")
    return "whsec_" + base64.b64encode(key).decode()


async def forward(
    consumer: Consumer | RemoteConsumer,
    url: str,
    secret: str,
    report: Callable[[Message, Reply], None],
    *,
    once: bool,
) -> None:
    """Wait out an outage, once the first call has worked. Unanswered messages come again."""
    # The developer has typed the URL, so any address is allowed.
    settings = Settings(secret_key=secrets.token_hex(32), allow_networks=["0.0.0.0/0", "::/0"])
    target = webhook_target(url, secret=secret, allow_networks=settings.allow_networks)
    box, threads = SecretBox.from_settings(settings), DaemonThreads("outbox-listen")
    endpoint = Endpoint("listen", "", "", Kind.WEBHOOK, sealed=box.seal("listen", target.secret))
    sender, has_worked = WebhookSender(settings, box), False
    receive = partial(consumer.receive, wait=0 if once else _WAIT)

    async def pass_on(message: ReceivedMessage) -> None:
        reply = await sender.send(endpoint, message.event, datetime.now(UTC))
        report(message, reply)
        error = "".join(filter(str.isprintable, reply.error))[:MAX_ERROR]
        is_done = reply.outcome is Outcome.SUCCEEDED
        answer = consumer.ack if is_done else partial(consumer.nack, error=error)
        await asyncio.wrap_future(threads.submit(answer, [message.receipt]))

    try:
        while True:
            try:
                messages = await asyncio.wrap_future(threads.submit(receive))
                if once and not messages:
                    return
                has_worked = True
                await asyncio.gather(*map(pass_on, messages))
            except (ServerAway, ConnectionFailure) as error:
                if once or not has_worked:
                    raise
                log.warning("%s. Trying again", describe(error))
                await asyncio.sleep(_WAIT)
    finally:
        await sender.close()
