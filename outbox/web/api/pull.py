"""The three routes of a pull endpoint's consumers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response
from pydantic import Field

from outbox.endpoints.pull.spec import SECRET_PREFIX
from outbox.manage import consumer as limits
from outbox.manage.consumer import Consumer, check_wait
from outbox.manage.views import Answered, View
from outbox.model.message import ReceivedMessage
from outbox.model.reply import MAX_ERROR
from outbox.settings import Settings
from outbox.web.access import bearer_token
from outbox.web.api.common import Body, JsonRoute, Name, json_router
from outbox.web.bodies import sender_of
from outbox.web.route import Handler, Tenant, callers_admin
from outbox.web.slots import RequestSlots

T = TypeVar("T")

_MAX_RECEIVE_BODY = 1024


class ConsumerRoute(JsonRoute):
    """The route takes the endpoint's secret, as well as a token that may manage the endpoint."""

    async def authenticate(self, request: Request) -> None:
        if (token := bearer_token(request)).startswith(SECRET_PREFIX):
            endpoints = request.app.state.admin.endpoints
            find = partial(endpoints.consumer, request.path_params["name"], secret=token)
            slots = request.app.state.slots
            # Logins have a share of their own, so that a flood at the sources does not use it up.
            request.state.outbox_consumer = await slots.run_for("pull logins", find)
        else:
            await super().authenticate(request)

    def body_limit(self, settings: Settings) -> int:
        """A consumer that waits for messages must hold none of the room for bodies."""
        return (
            _MAX_RECEIVE_BODY if self.endpoint is receive_messages else super().body_limit(settings)
        )

    async def respond(self, request: Request, handle: Handler) -> Response:
        """Each route takes a slot only while it uses MongoDB, and checks its caller each time."""
        return await handle(request)


router = json_router("pull", ConsumerRoute)


async def _run(request: Request, work: Callable[..., T], *arguments: object) -> T:
    slots: RequestSlots = request.app.state.slots
    return await slots.run_for(sender_of(request), work, *arguments)


async def callers_consumer(request: Request, name: Name, tenant: Tenant = None) -> Consumer:
    if consumer := getattr(request.state, "outbox_consumer", None):
        return consumer  # type: ignore[no-any-return]
    admin = await callers_admin(request, tenant)
    return await _run(request, admin.endpoints.consumer, name)


CallersConsumer = Annotated[Consumer, Depends(callers_consumer)]


class Receive(Body):
    """Times are seconds, or such as `500ms` or `5m`."""

    max: int = Field(limits.DEFAULT_MESSAGES, ge=1, le=limits.MAX_MESSAGES)
    wait: float | str = Field(0, description=f"For the first message, up to {limits.MAX_WAIT} s.")
    visibility: float | str | None = Field(
        None, description="The time to answer in. By default the endpoint's timeout, or 30 s."
    )


class Ack(Body):
    """The receipts of messages that are dealt with."""

    receipts: list[str] = Field(max_length=limits.MAX_MESSAGES)


class Nack(Ack):
    """The receipts of messages whose attempt has failed."""

    after: float | str | None = Field(None, description="By default the retry schedule's wait.")
    error: str = Field("", max_length=MAX_ERROR, description="Shown with the attempt.")


@dataclass(frozen=True)
class Received(View):
    """It is empty if no message came in time."""

    messages: list[ReceivedMessage]


@router.post("/endpoints/{name}/receive")
async def receive_messages(
    request: Request, consumer: CallersConsumer, asked: Receive | None = None
) -> Received:
    """Take a pull endpoint's next messages. The bearer token is the endpoint's secret."""
    asked = asked or Receive.model_validate({})
    take = partial(consumer.receive, max=asked.max, visibility=asked.visibility)
    polls = request.app.state.long_polls
    return Received(await polls.wait(request, consumer, take, check_wait(asked.wait)))


@router.post("/endpoints/{name}/ack")
async def ack_messages(request: Request, consumer: CallersConsumer, ack: Ack) -> Answered:
    """End the messages as done."""
    return await _run(request, consumer.ack, ack.receipts)


@router.post("/endpoints/{name}/nack")
async def nack_messages(request: Request, consumer: CallersConsumer, nack: Nack) -> Answered:
    """Return the messages as a failed attempt."""
    return await _run(request, partial(consumer.nack, **dict(nack)))
