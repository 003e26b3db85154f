"""Finding, replaying, discarding and erasing events."""

from typing import Annotated

from fastapi import Path, Query

from outbox.manage.views import Discarded, EventDetail, EventInfo, Page, Replayed
from outbox.model.names import Status
from outbox.web.api.common import Body, Force, Key, Name, Paging, Since, Until, json_router
from outbox.web.route import CallersAdmin

router = json_router("events")

EventId = Annotated[str, Path(alias="eventId")]


class Unrouted(Body):
    """Which UNROUTED events to replay."""

    routing_key: Key | None = None
    since: Since = None
    until: Until = None


class Failed(Body):
    """Which FAILED events to discard. `endpoint` takes those that failed only there."""

    routing_key: Key | None = None
    endpoint: Name | None = None
    since: Since = None
    until: Until = None


@router.get("/events")
def list_events(
    admin: CallersAdmin,
    page: Paging,
    status: Status | None = None,
    event_id: Annotated[Key | None, Query(alias="eventId")] = None,
    routing_key: Annotated[Key | None, Query(alias="routingKey")] = None,
    ordering_key: Annotated[Key | None, Query(alias="orderingKey")] = None,
    since: Since = None,
    until: Until = None,
) -> Page[EventInfo]:
    """The newest come first."""
    return admin.events.list(
        status=status,
        event_id=event_id,
        routing_key=routing_key,
        ordering_key=ordering_key,
        since=since,
        until=until,
        **page,
    )


@router.get("/events/{eventId:path}")
def get_event(event_id: EventId, admin: CallersAdmin) -> EventDetail:
    return admin.events.get(event_id)


@router.delete("/events/{eventId:path}/payload", status_code=204)
def erase_payload(event_id: EventId, admin: CallersAdmin) -> None:
    """Remove the payload, the headers and the responses for good. The id still dedupes."""
    admin.events.erase_payload(event_id)


@router.post("/event-replays/{eventId:path}")
def replay_event(
    event_id: EventId,
    admin: CallersAdmin,
    force: Force = False,
    include_cancelled: Annotated[bool, Query(alias="includeCancelled")] = False,
) -> Replayed:
    """Route an UNROUTED event again, repeat a DONE one, or else retry its FAILED deliveries."""
    return admin.events.replay(event_id, force=force, include_cancelled=include_cancelled)


@router.get("/event-documents/{ref}")
def get_event_document(ref: str, admin: CallersAdmin) -> EventDetail:
    """Find an event by the `ref` in a listing, which a malformed or duplicate event has too."""
    return admin.events.get(ref=ref)


@router.delete("/event-documents/{ref}", status_code=204)
def discard_event_document(ref: str, admin: CallersAdmin) -> None:
    """Discard a FAILED event by its `ref`."""
    admin.events.discard(ref=ref)


@router.post("/event-discards/{eventId:path}", status_code=204)
def discard_event(event_id: EventId, admin: CallersAdmin) -> None:
    """Delete a FAILED event with its deliveries. Its eventId can then be published again."""
    admin.events.discard(event_id)


@router.post("/event-discards")
def discard_failed_events(wanted: Failed, admin: CallersAdmin) -> Discarded:
    """Delete all FAILED events that match, however many."""
    return admin.events.discard_failed(**dict(wanted))


@router.post("/event-replays")
def replay_unrouted_events(wanted: Unrouted, admin: CallersAdmin) -> Replayed:
    """Send all UNROUTED events that match through today's bindings."""
    return admin.events.replay_unrouted(**dict(wanted))
