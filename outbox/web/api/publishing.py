"""Publishing events. The usual request, one small event, takes a shorter way than the rest."""

import base64
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, Self

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, ValidationError, model_validator

from outbox.errors import InvalidEvent, Unauthorized
from outbox.manage import Admin
from outbox.manage.publishing import Drafts, Outcome, receipts_of
from outbox.manage.views import Published
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.publishing import MAX_BATCH, MAX_BATCH_BYTES, NewEvent
from outbox.settings import Settings
from outbox.web.access import UNKNOWN_TOKEN, Access, bearer_token
from outbox.web.api.common import Body, JsonRoute, Key, Name, Time, json_router
from outbox.web.bodies import SMALL_BODY, announced_size, sender_of
from outbox.web.route import CallersAdmin, Handler, callers_admin, idempotency_key

_ENVELOPE = 64 * 1024


class Event(Body):
    """An event to publish."""

    routing_key: Key
    payload: Any = Field(
        None, description="A string's content is sent. Other JSON is sent exactly as written."
    )
    payload_base64: str | None = Field(None, description="A binary body, in place of `payload`.")
    event_id: Key | int | None = Field(None, description="Publishing it twice stores it once.")
    exchange: Name = DEFAULT_EXCHANGE
    ordering_key: Key | int | None = None
    headers: dict[str, str] | None = None
    content_type: Key | None = None
    not_before: Time | None = None
    expires_at: Time | None = None

    @model_validator(mode="after")
    def _read_payload(self) -> Self:
        if self.payload_base64 is not None:
            if self.payload is not None:
                raise InvalidEvent("give either payload or payloadBase64, not both")
            try:
                self.payload = base64.b64decode(self.payload_base64, validate=True)
            except ValueError:
                raise InvalidEvent("payloadBase64 is not base64 with padding") from None
        return self

    def arguments(self, default_id: str | None) -> dict[str, Any]:
        fields = {name: value for name, value in self if name != "payload_base64"}
        return fields | ({"event_id": default_id} if self.event_id is None else {})


class Batch(Body):
    """Events that are all checked, and then stored in order."""

    events: list[Event] = Field(max_length=MAX_BATCH)


class _Publishing(JsonRoute):
    async def authenticate(self, request: Request) -> None:
        """Only a caller that may publish gets room for bodies of these sizes."""
        await super().authenticate(request)
        request.state.outbox_admin.events.check_may_publish()

    def body_limit(self, settings: Settings) -> int:
        return MAX_BATCH_BYTES * 3 // 2


class _OneEvent(_Publishing):
    def body_limit(self, settings: Settings) -> int:
        """Leave room for base64 or escapes. The payload's own limit is checked later."""
        return 2 * settings.max_payload + _ENVELOPE

    async def respond(self, request: Request, handle: Handler) -> Response:
        """Do what `publish` does, but in one write with the tenant's other requests."""
        if not 0 < announced_size(request) <= SMALL_BODY:
            return await super().respond(request, handle)
        admin = await callers_admin(request, request.query_params.get("tenant"))
        try:
            event = Event.model_validate(await request.json())
        except ValidationError:
            return await super().respond(request, handle)  # FastAPI words the problem.
        drafts = admin.events.check_one(NewEvent(**event.arguments(idempotency_key(request))))
        writes, sender = request.app.state.writes, sender_of(request)
        write = _Write(admin, drafts, bearer_token(request))
        outcome = await writes.submit(write, (admin.tenant, sender), sender)
        (receipt,) = receipts_of(outcome)
        return JSONResponse({"eventId": receipt.event_id, "duplicate": receipt.duplicate}, 202)


class _Write(NamedTuple):
    admin: Admin
    drafts: Drafts
    token: str


def store_together(access: Access, writes: list[_Write]) -> Sequence[Outcome]:
    """The requests have one tenant and the same limits, so the first to arrive acts for all."""
    are_live = access.are_live([write.token for write in writes])
    live = list(compress(writes, are_live))
    first = min(live or writes, key=lambda write: write.admin.arrived_at or 0).admin
    outcomes = iter(first.events.store_checked([write.drafts for write in live]) if live else ())
    return [next(outcomes) if is_live else Unauthorized(UNKNOWN_TOKEN) for is_live in are_live]


one, many = json_router("events", _OneEvent), json_router("events", _Publishing)


def _documented(meaning: str) -> dict[str, Any]:
    header = {"name": "Idempotency-Key", "in": "header", "description": meaning}
    return {"parameters": [header | {"schema": {"type": "string", "minLength": 1}}]}


@one.post("/events", status_code=202, openapi_extra=_documented("The default for `eventId`."))
def publish(event: Event, request: Request, admin: CallersAdmin) -> Published:
    """202 means that a majority of the replica set has stored the event."""
    return admin.events.publish(**event.arguments(idempotency_key(request)))


@many.post(
    "/event-batches",
    status_code=202,
    openapi_extra=_documented("The default for each `eventId` is `KEY:POSITION`, from 0."),
)
def publish_batch(batch: Batch, request: Request, admin: CallersAdmin) -> list[Published]:
    """One answer for each event, in order."""
    key = idempotency_key(request)
    events = (NewEvent(**e.arguments(key and f"{key}:{at}")) for at, e in enumerate(batch.events))
    return list(admin.events.publish_many(events))
