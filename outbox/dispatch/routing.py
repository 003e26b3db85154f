"""One round of routing: claim events, and make a delivery for each of their endpoints."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime

from outbox.dispatch import commands as to
from outbox.dispatch.commands import Lane, RoutedEvent, Waiting
from outbox.dispatch.intake import Intake
from outbox.dispatch.router import Route, Router
from outbox.dispatch.sending import load_endpoints
from outbox.dispatch.settle import end_claims, promote
from outbox.endpoints.filters import Budget
from outbox.model.delivery import IDENTITY_LENGTH
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import DeliveryRow, Routable, new_delivery
from outbox.store.events.candidates import Found, Search
from outbox.store.events.states import EventClaim

log = logging.getLogger(__name__)

# For each place in the batch, a round makes this many deliveries for one tenant, and for all.
_TENANT_FAN_OUT = 2
_ROUND_FAN_OUT = 10
# A tenant's filters may take this many steps in a round. So many count as one delivery.
_FILTER_STEPS = 50_000
_STEPS_AS_ONE_DELIVERY = 100
# Many wildcards make a tenant's keys slow to match. Its turn ends after this much time.
_TENANT_CPU_SECONDS = 0.25
_MAX_FILTERED_BY = 100


class Routing:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._batch = store, settings.batch_size
        self._intake = Intake(store, settings)
        self._router = Router(store)

    def find(self, searches: Sequence[Search]) -> list[Found]:
        return [self._store.event_queries.pending(s, self._intake.to_skip()) for s in searches]

    def apply_slow_filters(self, event: Routable) -> bool:
        self._router.apply_slow_filters(event)
        self._intake.blocked.pop((event.tenant, event.ordering_key or ""), None)
        return True

    def route(self, command: to.Route, claim: EventClaim) -> tuple[to.Routed, int]:
        """Also returns how many events it claimed. After an error, calling it again is safe."""
        store, router = self._store, self._router
        # The routes are read after the candidates, so a binding made before an event routes it.
        tenants = {event.tenant for event in command.events if event.tenant}
        taken, _ = store.overlap(
            lambda: self._intake.take(claim, command.events), lambda: router.refresh(tenants)
        )
        router.refresh({event.tenant for event in taken.events} - tenants)
        routes, weights, slow = self._decide(taken.events)
        now, unstored, at_once = store.clock.now(), [], []
        for route in routes:
            event = route.event
            is_due = event.not_before is None or event.not_before <= now
            if route.endpoint_ids and event.first_claim and event.ordering_key is None and is_due:
                unstored += _unstored(route, claim.token, now)
            else:
                at_once.append(route)
        # Events of one round reach an endpoint in the order in which they were published.
        unstored.sort(key=lambda one: taken.by_identity[one.delivery_id[:IDENTITY_LENGTH]].turn)
        ids = {id_ for route in routes for id_ in route.endpoint_ids}
        endpoints = {id_: command.known[id_] for id_ in ids if id_ in command.known}
        endpoints |= load_endpoints(store, ids - endpoints.keys())
        due = self._store_deliveries(at_once, now)
        routed = {route.event.identity for route in routes}
        left = [event for event in taken.events if event.identity not in routed]
        self._end_claims(claim, at_once, [*left, *taken.out_of_turn])
        store.stats.count("events", sum(bool(r.endpoint_ids) for r in routes), outcome="routed")
        for event in slow:
            self._intake.block(event.tenant, event.ordering_key)
        given_back = [taken.by_identity[event.identity] for event in left]
        result = to.Routed(unstored, endpoints, due, weights, given_back, slow, taken.more)
        return result, len(taken.events) + taken.rejected

    def _decide(
        self, events: Sequence[Routable]
    ) -> tuple[list[Route], dict[Lane, float], list[Routable]]:
        """Find each event's endpoints, until its tenant or the whole round has cost enough."""
        routes, slow, ended = [], [], set()
        made: Counter[str | None] = Counter()
        costs: dict[Lane, list[float]] = defaultdict(list)
        budgets: dict[str, Budget] = defaultdict(lambda: Budget(_FILTER_STEPS))
        seconds: dict[str, float] = defaultdict(float)
        for event in events:
            if made[None] >= _ROUND_FAN_OUT * self._batch:
                break
            if (tenant := event.tenant) in ended or made[tenant] >= _TENANT_FAN_OUT * self._batch:
                continue
            before, began = budgets[tenant].left, time.thread_time()
            route = self._router.route(event, budgets[tenant])
            seconds[tenant] += time.thread_time() - began
            if seconds[tenant] > _TENANT_CPU_SECONDS:
                ended.add(tenant)
            if route is None:
                ended.add(tenant)
                if before < _FILTER_STEPS / 2:
                    continue
                slow.append(event)
            else:
                routes.append(route)
                made[tenant] += len(route.endpoint_ids)
                made[None] += len(route.endpoint_ids)
            filtering = (before - max(0, budgets[tenant].left)) // _STEPS_AS_ONE_DELIVERY
            deliveries = len(route.endpoint_ids) if route else 0
            costs[tenant, event.routing_key].append(max(1, deliveries + filtering))
        return routes, {lane: sum(own) / len(own) for lane, own in costs.items()}, slow

    def _store_deliveries(self, routes: Sequence[Route], now: datetime) -> set[str]:
        """Returns the lanes in which deliveries wait now."""
        deliveries = self._store.deliveries
        rows = [row for route in routes for row in _rows(route, now)]
        firsts = {row["line"]: row for row in reversed(rows) if "line" in row}
        for row in firsts.values():  # Should we stop before `promote`, settling does it.
            row["settleAt"] = now
        if existing := deliveries.insert_if_new(rows):  # They may all have ended by now.
            deliveries.settle_again(existing, now)
            reopened = {route.event.identity for route in routes if route.event.reopened}
            ids = [id_ for id_ in existing if id_[:IDENTITY_LENGTH] in reopened]
            if ids and (count := deliveries.replay_if_finished(ids, Status.FAILED, now)):
                log.info("replaying %d failed deliveries, as their events are PENDING again", count)
        return {*promote(self._store, firsts), *(row["lane"] for row in rows if "lane" in row)}

    def _end_claims(self, claim: EventClaim, routes: list[Route], left: list[Routable]) -> None:
        endings: dict[tuple[Status, tuple[str, ...]], list[Routable]] = defaultdict(list)
        for event, endpoint_ids, filtered_by in routes:
            status = Status.ROUTED if endpoint_ids else Status.UNROUTED
            endings[status, filtered_by[:_MAX_FILTERED_BY]].append(event)
        if left:
            endings[Status.PENDING, ()] = left
        for (status, filtered_by), events in endings.items():
            # One that a transaction has locked since its claim stays claimed, for recovery.
            ended, _ = end_claims(
                self._store, [one.ref for one in events], claim, status, filtered_by
            )
            if status is Status.UNROUTED:
                # Nobody has to listen to the outbox's own events, so those must raise no alert.
                own = 0 if filtered_by else sum(one.exchange == SYSTEM_EXCHANGE for one in events)
                outcome = "filtered" if filtered_by else "unrouted"
                self._store.stats.count("events", max(0, ended - own), outcome=outcome)


def _rows(route: Route, now: datetime) -> list[DeliveryRow]:
    is_sole = route.event.first_claim and len(route.endpoint_ids) == 1
    return [new_delivery(route.event, id_, now, sole=is_sole) for id_ in route.endpoint_ids]


def _unstored(route: Route, token: str, now: datetime) -> list[Waiting]:
    rows, filtered_by, due = _rows(route, now), route.filtered_by, now.timestamp()
    event = RoutedEvent(
        route.event.identity, route.event.ref, token, filtered_by[:_MAX_FILTERED_BY], len(rows)
    )
    return [Waiting(r["_id"], r["eventId"], r["size"], due, False, r, event) for r in rows]
