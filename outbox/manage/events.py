"""Publishing, finding and replaying events: `admin.events`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from outbox.errors import Conflict, InvalidInput
from outbox.manage import discards, erasure, portal_events, publishing, replays
from outbox.manage.event_views import EventViews, bookkeeping, is_withheld, status_of, tenant_of
from outbox.manage.paging import (
    DEFAULT_LIMIT,
    MAX_LIMIT,
    from_ref,
    page_of,
    read_cursor,
    read_period,
    read_status,
)
from outbox.manage.scope import Scope
from outbox.manage.views import (
    Discarded,
    EventDetail,
    EventInfo,
    Page,
    Published,
    Replayed,
    ReplayPreview,
)
from outbox.model.delivery import IDENTITY_LENGTH, id_bytes
from outbox.model.fields import read_key, read_text, read_time
from outbox.model.names import EVERY_TENANT, Status
from outbox.publishing import NewEvent
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.deliveries.browse import DeliveryFilter
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.browse import ERASED_AT, EventFilter
from outbox.store.events.retention import identity_of
from outbox.store.paging import Found, Position, RowPage, bad_cursor

_HOW_TO_MEND = (
    "publish a mended event under a new id, or under the same id after `outbox discard EVENT_ID`"
)


class Events:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._views = EventViews(scope)

    def publish(self, routing_key: str, payload: object = None, **options: Any) -> Published:
        """Store one event, outside any transaction. `options` are those of `Outbox.publish`."""
        drafts = self.check_one(NewEvent(routing_key, payload, **options))
        return publishing.receipts_of(self.store_checked([drafts])[0])[0]

    def publish_many(self, events: Iterable[NewEvent]) -> Sequence[Published]:
        """Check all of up to 1,000 events, then store them in order."""
        return publishing.receipts_of(self.store_checked([self.check_many(events)])[0])

    # The server takes the two steps of publishing apart, to store many requests with one write.

    def check_one(self, event: NewEvent) -> publishing.Drafts:
        return publishing.check_event(self._scope, event)

    def check_many(self, events: Iterable[NewEvent]) -> publishing.Drafts:
        return publishing.check_events(self._scope, events)

    def store_checked(self, requests: Sequence[publishing.Drafts]) -> Sequence[publishing.Outcome]:
        return publishing.store_requests(self._scope, requests)

    def get(
        self, event_id: Key | None = None, *, ref: str | None = None, sent_to: str | None = None
    ) -> EventDetail:
        """Find an event by its eventId, or by the `ref` that every listed event has.

        `sent_to` names an endpoint that got it. The body is then what its transform gives.
        """
        row = find_event(self._scope, event_id, ref, whole=True)
        return self._views.detail(portal_events.as_sent(self._scope, row, sent_to))

    def list(
        self,
        *,
        status: str | None = None,
        event_id: Key | None = None,
        routing_key: str | None = None,
        ordering_key: Key | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        notices: bool = True,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[EventInfo]:
        """List events, newest first, that were received from `since` to just before `until`.

        `notices=False` leaves out the outbox's own events that nothing is bound to.
        """
        scope = self._scope
        scope.require("read")
        after = read_cursor(cursor, limit)
        wanted = replace(
            self._filter(routing_key, since, until, notices),
            status=read_status(status, tuple(Status)),
            ordering_key=read_key("the ordering key", ordering_key),
        )
        if name := read_key("the eventId", event_id):
            found = self._with_event_id(name, wanted, after or [0], limit)
        elif scope.rights.portal:
            found = self._delivered_to_portal(wanted, after, limit)
        else:
            found = scope.store.event_browser.page(wanted, after, limit)
        views = self._views.summaries(found.rows)
        # An event that was claimed while the page was read is found twice.
        return page_of({view.ref: view for view in views}.values(), found.next)

    def partly_failed(
        self,
        *,
        event_id: Key | None = None,
        routing_key: str | None = None,
        ordering_key: Key | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Sequence[EventInfo]:
        """Find the events that are still under way, among those of the latest failed deliveries."""
        scope = self._scope
        scope.require("read")
        scope.refuse_portal("list events that partly failed")
        failed = DeliveryFilter(scope.tenant, Status.FAILED, visible=scope.visible_deliveries())
        ids = [row["event"] for row in page_by_id(scope, failed, None, MAX_LIMIT).rows]
        wanted = replace(
            self._filter(routing_key, since, until, True),
            status=Status.ROUTED,
            ordering_key=read_key("the ordering key", ordering_key),
        )
        views = self._views.summaries(scope.store.event_browser.matching(ids, wanted))
        name = read_key("the eventId", event_id)
        return [view for view in reversed(views) if name in (None, view.event_id)]

    def replay(
        self,
        event_id: Key | None = None,
        *,
        ref: str | None = None,
        force: bool = False,
        include_cancelled: bool = False,
        only_bound: bool = False,
        repeat: bool = True,
    ) -> Replayed:
        """Route an UNROUTED event again, repeat a DONE one, or else retry its FAILED deliveries.

        With `only_bound`, an UNROUTED event that still matches no binding is skipped. Without
        `repeat`, a DONE event is refused.
        """
        scope = self._scope
        scope.require("manage")
        row = find_event(scope, event_id, ref)
        status, result = status_of(row), Replayed()
        if ERASED_AT in row:
            raise replays.payload_erased()
        if only_bound and status is Status.UNROUTED and not replays.todays_routes(scope)(row):
            return Replayed(skipped=1)
        with self._audited("event.replayed", row):
            if status is Status.UNROUTED:
                if not replays.may_reroute(scope)(row):
                    raise replays.for_the_administrator()
                result = Replayed(scope.store.events.reroute_if_unrouted([row["_id"]]))
            elif event_identity := identity_of(row):
                wanted = Status.DONE if repeat and status is Status.DONE else Status.FAILED
                result = replays.replay_deliveries_of(
                    scope, event_identity, wanted, force, include_cancelled
                )
            if not result.replayed:
                advices = {Status.FAILED: _HOW_TO_MEND, Status.DONE: "there is nothing to do"}
                advice = advices.get(status, "let it finish")
                raise Conflict(f"the event is {status} and has no failed delivery: {advice}")
        replays.show_at_once(scope)
        return result

    def replay_unrouted(
        self,
        *,
        routing_key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        notices: bool = True,
        only_bound: bool = False,
        progress: replays.Progress | None = None,
    ) -> Replayed:
        """Send all UNROUTED events that match through today's bindings."""
        scope = self._scope
        scope.require("manage")
        scope.refuse_portal("replay unrouted events")
        wanted = self._filter(routing_key, since, until, notices)
        scope.record("events.replayed", routing_key or "", since=wanted.since, until=wanted.until)
        return replays.add_up(replays.reroute_all(scope, wanted, only_bound), progress)

    def preview_unrouted(
        self,
        *,
        routing_key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        notices: bool = True,
        only_bound: bool = False,
        cap: int = replays.PREVIEW_CAP,
    ) -> ReplayPreview:
        """Count what `replay_unrouted` would do, among about `cap` UNROUTED events."""
        self._scope.require("read")
        self._scope.refuse_portal("count unrouted events")
        wanted = self._filter(routing_key, since, until, notices)
        return replays.preview_reroute(self._scope, wanted, cap, only_bound)

    def erase_payload(self, event_id: Key | None = None, *, ref: str | None = None) -> None:
        """Remove the payload, the headers and the responses. The id still dedupes."""
        scope = self._scope
        scope.require_administrator("erase a payload")
        row = find_event(scope, event_id, ref)
        # A duplicate that was never sent holds the same content.
        name = read_key("the eventId", event_id)
        rows = (
            scope.store.event_browser.with_event_id(name, EventFilter(scope.tenant))
            if name
            else [row]
        )
        event = self._views.summaries([row])[0]
        owner = replace(scope, tenant=event.tenant)
        owner.record("event.payload_erased", event.event_id or event.ref)
        erasure.erase_payloads(scope, [one["_id"] for one in rows])

    def discard(self, event_id: Key | None = None, *, ref: str | None = None) -> None:
        """Delete a FAILED event with its deliveries. Its eventId can then be published again."""
        scope = self._scope
        scope.require_administrator("discard an event")
        row = find_event(scope, event_id, ref)
        with self._audited("event.discarded", row):
            discards.discard_one(scope, row)

    def discard_failed(
        self,
        *,
        routing_key: str | None = None,
        endpoint: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        failed_before: datetime | None = None,
        progress: discards.Progress | None = None,
    ) -> Discarded:
        """Delete all FAILED events that match. `endpoint` takes those that failed only there."""
        scope = self._scope
        scope.require_administrator("discard events")
        wanted = replace(self._filter(routing_key, since, until, True), status=Status.FAILED)
        endpoint_id = None if endpoint is None else scope.endpoint(endpoint, or_shared=True).id
        asked = {"endpoint": endpoint, "since": wanted.since, "until": wanted.until}
        with scope.audited("events.discarded", routing_key or "", **asked) as details:
            total = discards.discard_all(
                scope, wanted, endpoint_id, read_time("failed_before", failed_before), progress
            )
            details["discarded"] = total.discarded
        return total

    def _audited(self, action: str, row: Document) -> AbstractContextManager[object]:
        event = self._views.summaries([row])[0]
        owner = replace(self._scope, tenant=event.tenant)
        return owner.audited(action, event.event_id or event.ref)

    def _filter(
        self, routing_key: str | None, since: object, until: object, notices: bool
    ) -> EventFilter:
        start, end = read_period(since, until)
        key = None if routing_key is None else read_text("the routing key", routing_key)
        return EventFilter(self._scope.tenant, None, key, since=start, until=end, notices=notices)

    def _seen(
        self, find: Callable[[EventFilter], Sequence[Document]], wanted: EventFilter
    ) -> Sequence[Document]:
        """The status is compared last, since a portal sees another than the stored one."""
        rows = (portal_events.as_seen(self._scope, r) for r in find(replace(wanted, status=None)))
        return [row for row in rows if row and wanted.status in (None, status_of(row))]

    def _with_event_id(self, name: str, wanted: EventFilter, after: Position, limit: int) -> Found:
        if len(after) != 1 or type(start := after[0]) is not int or start < 0:
            raise bad_cursor()
        rows = self._seen(partial(self._scope.store.event_browser.with_event_id, name), wanted)
        end = start + limit
        return Found([*rows[start:end]], [end] if end < len(rows) else None)

    def _delivered_to_portal(
        self, wanted: EventFilter, after: Position | None, limit: int
    ) -> Found:
        """Walk the portal's deliveries, so that not even a cursor tells of any other event."""
        scope = self._scope
        visible = scope.visible_deliveries()
        of_portal = DeliveryFilter(
            scope.tenant, since=wanted.since, until=wanted.until, visible=visible
        )
        deliveries, rest = scope.store.delivery_browser.page(of_portal, after, limit)
        ids = [one["event"] for one in deliveries]
        rows = [*self._seen(partial(scope.store.event_browser.matching, ids), wanted)]
        rows.sort(
            key=lambda row: (bookkeeping(row).get("receivedAt"), id_bytes(row["_id"])), reverse=True
        )
        if rest and deliveries:
            # An event's deliveries are neighbours. The next page skips those of the last one.
            rest = [min(rest[0], deliveries[-1]["_id"][:IDENTITY_LENGTH])]
        return Found(rows, rest)


def page_by_id(
    scope: Scope, wanted: DeliveryFilter, after: Position | None, limit: int
) -> RowPage[DeliveryRow]:
    store, spans_tenants = scope.store, scope.tenant == EVERY_TENANT
    is_open = wanted.status in (Status.PENDING, Status.CLAIMED)
    is_open |= wanted.status is Status.FAILED and spans_tenants
    if not is_open or wanted.endpoint_id or wanted.event_identity:
        return store.delivery_browser.page(wanted, after, limit)
    ids = None if spans_tenants else store.endpoint_catalog.ids(scope.tenant)
    return store.delivery_browser.page_of_open(wanted, ids, after, limit)


def find_event(
    scope: Scope, event_id: Key | None, ref: str | None, *, whole: bool = False
) -> Document:
    """Find the one event that a caller names, if that caller may see it."""
    scope.require("read")
    events = scope.store.event_browser
    if ref is not None and event_id is None:
        name, row = ref, events.get(scope.tenant, from_ref(ref), whole=whole)
    elif ref is None and (name := read_key("the eventId", event_id) or ""):
        rows = events.with_event_id(name, EventFilter(scope.tenant))
        if len(set(map(tenant_of, rows))) > 1:
            raise Conflict(f"several tenants have an event {name!r}: name the tenant")
        row = rows[0] if rows else None
        if row and whole:
            row = events.get(scope.tenant, row["_id"], whole=True)
    else:
        raise InvalidInput("name the event by either its eventId or its ref")
    if row is None or (row := portal_events.as_seen(scope, row)) is None:
        raise scope.missing("event", name)
    if is_withheld(scope, row):
        return {field: value for field, value in row.items() if field not in ("payload", "headers")}
    return row
