"""Publishing, finding and replaying events: `admin.events`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from outbox.errors import Conflict, Forbidden, InvalidEvent, InvalidInput
from outbox.manage import replays
from outbox.manage.event_views import bookkeeping, detail, summary
from outbox.manage.paging import (
    DEFAULT_LIMIT,
    from_ref,
    page_of,
    read_cursor,
    read_period,
    read_status,
)
from outbox.manage.scope import Scope
from outbox.manage.views import EventDetail, EventInfo, Page, Published, Replayed
from outbox.model.delivery import identity
from outbox.model.fields import read_key, read_name, read_text
from outbox.model.names import DEFAULT_EXCHANGE, SYSTEM_EXCHANGE, Status
from outbox.model.topology import BUILT_IN_EXCHANGES
from outbox.publishing import MAX_BATCH, NewEvent, publish_with_receipts
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.events.browse import EventFilter
from outbox.store.paging import Found, Position, bad_cursor


class Events:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def publish(self, routing_key: str, payload: object = None, **options: Any) -> Published:
        """Store one event, outside any transaction. `options` are those of `Outbox.publish`."""
        try:
            return self.publish_many([NewEvent(routing_key, payload, **options)])[0]
        except InvalidEvent as error:
            raise type(error)(str(error).removeprefix("events[0]: ")) from None

    def publish_many(self, events: Iterable[NewEvent]) -> Sequence[Published]:
        """Check all of up to 1,000 events, then store them in order."""
        scope = self._scope
        tenant = scope.one_tenant("publish")
        batch = tuple(islice(events, MAX_BATCH + 1))
        exchanges = set()
        for index, event in enumerate(batch):
            if not isinstance(event, NewEvent):
                raise InvalidEvent(f"events[{index}] is not a NewEvent: wrap it in one")
            if event.tenant not in (None, tenant):
                raise Forbidden(f"events[{index}] names a tenant other than {tenant!r}")
            exchanges.add(read_name(f"events[{index}]: exchange", event.exchange, DEFAULT_EXCHANGE))
        if SYSTEM_EXCHANGE in exchanges:
            raise InvalidEvent(f"only the outbox publishes on {SYSTEM_EXCHANGE!r}: use another")
        exchanges -= BUILT_IN_EXCHANGES.keys()
        if absent := exchanges - scope.store.exchanges.types(tenant, exchanges).keys():
            raise scope.missing("exchange", min(absent))
        owned = [replace(event, tenant=tenant) for event in batch]
        return [
            Published(*receipt) for receipt in publish_with_receipts(scope.connection.outbox, owned)
        ]

    def get(self, event_id: Key | None = None, *, ref: str | None = None) -> EventDetail:
        """Find an event by its eventId, or by the `ref` that every listed event has."""
        row = find_event(self._scope, event_id, ref, whole=True)
        return detail(row, restricted=self._scope.restricted)

    def list(
        self,
        *,
        status: str | None = None,
        event_id: Key | None = None,
        routing_key: str | None = None,
        ordering_key: Key | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[EventInfo]:
        """List events, newest first, that were received from `since` to just before `until`."""
        scope = self._scope
        after = read_cursor(cursor, limit)
        wanted = replace(
            self._filter(routing_key, since, until),
            status=read_status(status, tuple(Status)),
            ordering_key=read_key("the ordering key", ordering_key),
        )
        if name := read_key("the eventId", event_id):
            found = self._with_event_id(name, wanted, after or [0], limit)
        else:
            found = scope.store.event_browser.page(wanted, after, limit)
        views = (summary(row, restricted=scope.restricted) for row in found.rows)
        # An event that was claimed while the page was read is found twice.
        return page_of({view.ref: view for view in views}.values(), found.next)

    def replay(
        self, event_id: Key | None = None, *, ref: str | None = None, force: bool = False
    ) -> Replayed:
        """Route an UNROUTED event again, repeat a DONE one, or else retry its FAILED deliveries."""
        scope = self._scope
        row = find_event(scope, event_id, ref)
        event = summary(row, restricted=scope.restricted)
        result = Replayed()
        if event.status is Status.UNROUTED:
            if not replays.may_reroute(scope)(event):
                raise Forbidden(
                    "only the administrator may replay to an endpoint of the deployment"
                )
            result = Replayed(scope.store.events.reroute_if_unrouted([row["_id"]]))
        elif event_identity := identity_of(row):
            status = Status.DONE if event.status is Status.DONE else Status.FAILED
            result = replays.replay_deliveries_of(scope, event_identity, status, force)
            replays.show_at_once(scope)
        if result.replayed:
            return result
        advice = "publish a mended event" if event.status is Status.FAILED else "let it finish"
        raise Conflict(f"the event is {event.status} and has no failed delivery: {advice}")

    def replay_unrouted(
        self,
        *,
        routing_key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        progress: replays.Progress | None = None,
    ) -> Replayed:
        """Send all UNROUTED events that match through today's bindings."""
        wanted = self._filter(routing_key, since, until)
        return replays.add_up(replays.reroute_all(self._scope, wanted), progress)

    def _filter(self, routing_key: str | None, since: object, until: object) -> EventFilter:
        start, end = read_period(since, until)
        key = None if routing_key is None else read_text("the routing key", routing_key)
        return EventFilter(self._scope.tenant, routing_key=key, since=start, until=end)

    def _with_event_id(self, name: str, wanted: EventFilter, after: Position, limit: int) -> Found:
        if len(after) != 1 or type(start := after[0]) is not int or start < 0:
            raise bad_cursor()
        rows = self._scope.store.event_browser.with_event_id(name, wanted)
        end = start + limit
        return Found(rows[start:end], [end] if end < len(rows) else None)


def find_event(
    scope: Scope, event_id: Key | None, ref: str | None, *, whole: bool = False
) -> Document:
    events = scope.store.event_browser
    if ref is not None and event_id is None:
        name, document_id = ref, from_ref(ref)
    elif ref is None and (name := read_key("the eventId", event_id) or ""):
        rows = events.with_event_id(name, EventFilter(scope.tenant))
        if not rows:
            raise scope.missing("event", name)
        if len({summary(row, restricted=False).tenant for row in rows}) > 1:
            raise Conflict(f"several tenants have an event {name!r}: name the tenant")
        if not whole:
            return rows[0]
        document_id = rows[0]["_id"]
    else:
        raise InvalidInput("name the event by either its eventId or its ref")
    if row := events.get(scope.tenant, document_id, whole=whole):
        return row
    raise scope.missing("event", name)


def identity_of(row: Document) -> str | None:
    """The ids of an event's deliveries start with this. An unclaimed event has none."""
    origin = bookkeeping(row).get("origin")
    return identity(origin, row["_id"]) if isinstance(origin, str) else None
