"""Finding events: `admin.events`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from outbox.errors import InvalidInput
from outbox.manage import previews
from outbox.manage.deliveries import page_by_id
from outbox.manage.event_lookup import (
    as_seen,
    concealing_endpoint,
    deliveries_of,
    event_filter,
    find_event,
    named,
)
from outbox.manage.event_removal import EventRemoval
from outbox.manage.event_replays import EventReplays
from outbox.manage.event_views import bookkeeping, detail_of, status_of, summaries_of
from outbox.manage.paging import DEFAULT_LIMIT, MAX_LIMIT, read_status
from outbox.manage.publishing import EventPublishing
from outbox.manage.views import EventDetail, EventInfo, Page
from outbox.model.customers import customers_id
from outbox.model.delivery import IDENTITY_LENGTH, id_bytes
from outbox.model.fields import read_key
from outbox.model.names import Status
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.events.browse import ERASED_AT, EventFilter
from outbox.store.paging import Found, Position, bad_cursor


class Events(EventPublishing, EventReplays, EventRemoval):
    def get(
        self, event_id: Key | None = None, *, ref: str | None = None, sent_to: str | None = None
    ) -> EventDetail:
        """Find an event by its eventId, or by the `ref` that every listed event has.

        `sent_to` names an endpoint that got it. The body is then what its transform gives.
        """
        scope = self._scope
        row = find_event(scope, event_id, ref, whole=True)
        endpoint = concealing_endpoint(scope, row)
        if sent_to is not None:
            endpoint = scope.endpoint(sent_to)
            if endpoint.id not in {one["endpoint"] for one in deliveries_of(scope, row)}:
                raise scope.missing("delivery of this event to", sent_to)
            scope.require_control(endpoint, "see what is sent to")
        if endpoint and endpoint.transform and ERASED_AT not in row:
            try:
                stored = previews.stored_event(scope, row)
                sent = previews.transformed(endpoint, stored, "view of a transformed event")
                row |= {
                    "payload": sent.body,
                    "contentType": sent.content_type,
                    "headers": sent.headers,
                }
            except InvalidInput:  # Nothing is sent, and the error may quote what it leaves out.
                row |= {"payload": b""}
        return detail_of(scope, row)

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
        after = self._position(cursor, limit)
        wanted = event_filter(scope, read_status(status, tuple(Status)), routing_key, since, until)
        key = read_key("the ordering key", ordering_key)
        wanted = replace(wanted, ordering_key=key, notices=notices)
        if name := read_key("the eventId", event_id):
            found = self._with_event_id(name, wanted, after or [0], limit)
        elif scope.rights.portal:
            found = self._delivered_to_portal(wanted, after, limit)
        else:
            found = scope.store.event_browser.page(wanted, after, limit)
        views = summaries_of(scope, found.rows)
        # An event that was claimed while the page was read is found twice.
        return self._page({view.ref: view for view in views}.values(), found.next)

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
        scope.require("read", not_for_portal="list events that partly failed")
        failed = page_by_id(scope, scope.delivery_filter(Status.FAILED), None, MAX_LIMIT).rows
        wanted = event_filter(scope, Status.ROUTED, routing_key, since, until)
        wanted = replace(wanted, ordering_key=read_key("the ordering key", ordering_key))
        rows = scope.store.event_browser.matching([row["event"] for row in failed], wanted)
        views = summaries_of(scope, rows)
        if name := read_key("the eventId", event_id):
            views = [view for view in views if view.event_id in (name, customers_id(name))]
        return views[::-1]

    def _seen(
        self, find: Callable[[EventFilter], Sequence[Document]], wanted: EventFilter
    ) -> Sequence[Document]:
        """The status is compared last, since a portal sees another than the stored one."""
        rows = (as_seen(self._scope, r) for r in find(replace(wanted, status=None)))
        return [row for row in rows if row and wanted.status in (None, status_of(row))]

    def _with_event_id(self, name: str, wanted: EventFilter, after: Position, limit: int) -> Found:
        if len(after) != 1 or type(start := after[0]) is not int or start < 0:
            raise bad_cursor()
        rows = self._seen(partial(named, self._scope, name), wanted)
        end = start + limit
        return Found([*rows[start:end]], [end] if end < len(rows) else None)

    def _delivered_to_portal(
        self, wanted: EventFilter, after: Position | None, limit: int
    ) -> Found:
        """Walk the portal's deliveries, so that not even a cursor tells of any other event."""
        scope = self._scope
        of_portal = replace(scope.delivery_filter(), since=wanted.since, until=wanted.until)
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
