"""Replaying an event, and routing UNROUTED events again. It is a part of `admin.events`."""

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from itertools import islice

from outbox.errors import Conflict
from outbox.manage import replays
from outbox.manage.event_lookup import event_filter, find_event
from outbox.manage.event_views import audited, exchange_of, status_of, tenant_of
from outbox.manage.paging import MAX_LIMIT, Progress, add_up, batches
from outbox.manage.scope import Section
from outbox.manage.views import Replayed, ReplayPreview
from outbox.model.event import Event
from outbox.model.names import Status
from outbox.model.numbers import whole_number
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.publishing.documents import Key
from outbox.routing import RoutingTable
from outbox.store.collections import Document
from outbox.store.deliveries.browse import DeliveryFilter
from outbox.store.events.browse import ERASED_AT, EventFilter
from outbox.store.events.retention import identity_of

_ADVICE = {
    Status.DONE: "there is nothing to do",
    Status.FAILED: "publish a mended event under a new id, or under the same id after "
    "`outbox discard EVENT_ID`",
}


class EventReplays(Section):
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
        if status is Status.UNROUTED or ERASED_AT in row:
            if (obstacle := self._obstacle_finder(only_bound)(row)) == "unbound":
                return Replayed(skipped=1)
            if obstacle:
                raise replays.refusal(obstacle)
        with audited(scope, "event.replayed", row):
            if status is Status.UNROUTED:
                result = Replayed(scope.store.events.reroute_if_unrouted([row["_id"]]))
            elif identity := identity_of(row):
                kind = Status.DONE if repeat and status is Status.DONE else Status.FAILED
                result = replays.replay_deliveries_of(
                    scope, identity, kind, force, include_cancelled
                )
            if not result.replayed and scope.restricted and self._has_failed_delivery(row):
                raise replays.refusal("forbidden")
            if not result.replayed:
                advice = _ADVICE.get(status, "let it finish")
                raise Conflict(f"the event is {status} and has no failed delivery: {advice}")
        replays.settle_now(scope)
        return result

    def replay_unrouted(
        self,
        *,
        routing_key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        notices: bool = True,
        only_bound: bool = False,
        progress: Progress[Replayed] = None,
    ) -> Replayed:
        """Send all UNROUTED events that match through today's bindings, oldest first."""
        scope = self._scope
        scope.require("manage", not_for_portal="replay unrouted events")
        wanted = event_filter(scope, None, routing_key, since, until)
        scope.record("events.replayed", routing_key or "", since=wanted.since, until=wanted.until)
        obstacle_of = self._obstacle_finder(only_bound)

        def reroute(rows: list[Document]) -> Replayed:
            ids = [row["_id"] for row in rows if not obstacle_of(row)]
            return Replayed(scope.store.events.reroute_if_unrouted(ids), len(rows) - len(ids))

        found = scope.store.event_browser.unrouted(self._unrouted(wanted, notices), MAX_LIMIT)
        steps = (reroute(rows) for rows in found if rows)
        return add_up(Replayed(), steps, progress)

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
        self._scope.require("read", not_for_portal="count unrouted events")
        wanted = self._unrouted(event_filter(self._scope, None, routing_key, since, until), notices)
        found = batches(partial(self._store.event_browser.page, wanted, limit=MAX_LIMIT))
        most = math.ceil(whole_number("cap", cap, 1, replays.PREVIEW_CAP) / MAX_LIMIT)
        obstacle_of = self._obstacle_finder(only_bound)
        obstacles = [obstacle_of(row) for rows in islice(found, most) for row in rows]
        return replays.preview_of(obstacles, is_exact=next(found, None) is None)

    def _has_failed_delivery(self, row: Document) -> bool:
        """One to a hidden endpoint counts too, since it is what made the event FAILED."""
        if status_of(row) is not Status.FAILED or not (identity := identity_of(row)):
            return False
        wanted = DeliveryFilter(tenant_of(row), Status.FAILED, event_identity=identity)
        return bool(self._store.delivery_browser.page(wanted, None, 1).rows)

    def _unrouted(self, wanted: EventFilter, notices: bool) -> EventFilter:
        until = replays.not_after_now(self._scope, wanted.until)
        return replace(wanted, status=Status.UNROUTED, notices=notices, until=until)

    def _obstacle_finder(self, only_bound: bool) -> Callable[[Document], replays.Obstacle | None]:
        """A tenant's token must not replay to the deployment's endpoints through a new binding."""
        store, barred = self._store, set()
        if self._scope.restricted:
            barred = store.endpoints.ids_of_deployment(self._scope.tenant)

        @cache
        def table(tenant: str) -> RoutingTable:
            return RoutingTable(store.routes.exchanges(tenant), store.routes.bindings(tenant))

        def obstacle_of(row: Document) -> replays.Obstacle | None:
            if ERASED_AT in row:
                return "erased"
            if self._scope.restricted and exchange_of(row) == TASKS_EXCHANGE:
                return "forbidden"
            if not (only_bound or barred):
                return None
            event = Event(
                event_id="",
                tenant=tenant_of(row),
                exchange=exchange_of(row),
                routing_key=str(row.get("routingKey", "")),
                by_tenant=row.get("byTenant") is True,
            )
            reached = table(event.tenant).reach(event).endpoint_ids
            if only_bound and not reached:
                return "unbound"
            return None if barred.isdisjoint(reached) else "forbidden"

        return obstacle_of
