"""Publishing, finding and replaying events."""

import base64
from typing import Annotated, Any, Self

from fastapi import Path, Query
from pydantic import Field, model_validator

from outbox.errors import InvalidEvent
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.views import EventDetail, EventInfo, Page, Published, Replayed
from outbox.model.names import DEFAULT_EXCHANGE, Status
from outbox.publishing import MAX_BATCH, MAX_BATCH_BYTES, NewEvent
from outbox.settings import Settings
from outbox.web.api.common import (
    Body,
    Cursor,
    Force,
    JsonRoute,
    Key,
    Limit,
    Name,
    Since,
    Time,
    Until,
    json_router,
)
from outbox.web.api.json_body import RawJson
from outbox.web.route import CallersAdmin

_ENVELOPE = 64 * 1024


class _OneEvent(JsonRoute):
    def body_limit(self, settings: Settings) -> int:
        """With room for base64 or escapes. The payload's own limit is checked later."""
        return 2 * settings.max_payload + _ENVELOPE


class _ManyEvents(JsonRoute):
    def body_limit(self, settings: Settings) -> int:
        return MAX_BATCH_BYTES * 3 // 2


one, many = json_router("events", _OneEvent), json_router("events", _ManyEvents)
router = json_router("events")
routers = (one, many, router)

EventId = Annotated[str, Path(alias="eventId")]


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
        if isinstance(self.payload, RawJson):
            self.payload = self.payload.text
        if self.payload_base64 is not None:
            if self.payload is not None:
                raise InvalidEvent("give either payload or payloadBase64, not both")
            try:
                self.payload = base64.b64decode(self.payload_base64, validate=True)
            except ValueError:
                raise InvalidEvent("payloadBase64 is not base64 with padding") from None
        return self

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self if name != "payload_base64"}


class Batch(Body):
    """Events that are all checked, and then stored in order."""

    events: list[Event] = Field(max_length=MAX_BATCH)


class Unrouted(Body):
    """Which UNROUTED events to replay."""

    routing_key: Key | None = None
    since: Since = None
    until: Until = None


@one.post("/events", status_code=202)
def publish(event: Event, admin: CallersAdmin) -> Published:
    """202 means that a majority of the replica set has stored the event."""
    return admin.events.publish(**event.arguments())


@many.post("/event-batches", status_code=202)
def publish_batch(batch: Batch, admin: CallersAdmin) -> list[Published]:
    """One answer for each event, in order."""
    return list(admin.events.publish_many(NewEvent(**e.arguments()) for e in batch.events))


@router.get("/events")
def list_events(
    admin: CallersAdmin,
    status: Status | None = None,
    event_id: Annotated[Key | None, Query(alias="eventId")] = None,
    routing_key: Annotated[Key | None, Query(alias="routingKey")] = None,
    ordering_key: Annotated[Key | None, Query(alias="orderingKey")] = None,
    since: Since = None,
    until: Until = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[EventInfo]:
    """The newest come first."""
    return admin.events.list(
        status=status,
        event_id=event_id,
        routing_key=routing_key,
        ordering_key=ordering_key,
        since=since,
        until=until,
        cursor=cursor,
        limit=limit,
    )


@router.get("/events/{eventId:path}")
def get_event(event_id: EventId, admin: CallersAdmin) -> EventDetail:
    return admin.events.get(event_id)


@router.post("/event-replays/{eventId:path}")
def replay_event(event_id: EventId, admin: CallersAdmin, force: Force = False) -> Replayed:
    """Route an UNROUTED event again, repeat a DONE one, or else retry its FAILED deliveries."""
    return admin.events.replay(event_id, force=force)


@router.get("/event-documents/{ref}")
def get_event_document(ref: str, admin: CallersAdmin) -> EventDetail:
    """Find an event by the `ref` in a listing, which a malformed or duplicate event has too."""
    return admin.events.get(ref=ref)


@router.post("/event-replays")
def replay_unrouted_events(wanted: Unrouted, admin: CallersAdmin) -> Replayed:
    """Send all UNROUTED events that match through today's bindings."""
    return admin.events.replay_unrouted(**dict(wanted))
