"""One dispatch pass: claim due deliveries, route new events, and publish a task for each claim."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

from pymongo.errors import PyMongoError

from outbox.dispatch.budget import DispatchBudget, Throttle
from outbox.dispatch.intake import BlockedKeys, Intake, take_in
from outbox.dispatch.result import ClaimOutcome, DispatchResult, OutcomeNotStored, Publisher
from outbox.dispatch.router import Router
from outbox.dispatch.turns import choose
from outbox.model.backoff import backoff
from outbox.model.delivery import Claim, new_token
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.clock import Clock
from outbox.store.deliveries.rows import DeliveryRow, Routable, claim_new, is_ready, new_delivery
from outbox.store.monitoring.workers import Capacity

# A pass stops routing once it has made this many deliveries for each place in the batch.
_FAN_OUT_FACTOR = 10
_REPUBLISH_WAIT = (0.5, 10.0)


@dataclass(slots=True)
class DispatchState:
    """What passes hand on to each other. All of it may be lost or out of date."""

    capacity: Capacity
    throttle: Throttle = field(default_factory=Throttle)
    router: Router = field(default_factory=Router)
    blocked_keys: BlockedKeys = field(default_factory=BlockedKeys)
    event_limit: int | None = None  # lowered while events fan out widely
    failed_publishes: int = 0  # in a row
    budget: DispatchBudget | None = None  # of the last pass


def dispatch(
    store: Store,
    publisher: Publisher,
    clock: Clock,
    settings: Settings,
    state: DispatchState,
    *,
    only_new: bool = False,
    lease_lost: Callable[[], bool] = lambda: False,
) -> DispatchResult:
    """Handle one bounded batch. If it raises, recovery takes over the claims that it left.

    With `only_new` it looks for no due deliveries and counts no open claims, unless an endpoint
    has a backlog. That saves a new event three round trips or four.

    Once the lease is lost it claims no delivery: the next leader may have used the same room.
    """
    return _Pass(store, publisher, clock, settings, state, lease_lost).run(only_new)


class _Pass:
    def __init__(
        self,
        store: Store,
        publisher: Publisher,
        clock: Clock,
        settings: Settings,
        state: DispatchState,
        lease_lost: Callable[[], bool],
    ) -> None:
        self._store = store
        self._publisher = publisher
        self._clock = clock
        self._settings = settings
        self._state = state
        self._lease_lost = lease_lost
        self._outcomes: list[ClaimOutcome] = []
        self._claim_time = timedelta(seconds=settings.claim_timeout)
        self._ordered = False
        self._more = False

    def run(self, only_new: bool) -> DispatchResult:
        store, settings, state = self._store, self._settings, self._state
        now = self._clock.now()
        if budget := state.budget if only_new else None:
            budget.move_to(now)
        if budget is None or not state.throttle.backlogged <= state.throttle.resting.keys():
            self._more = (
                store.deliveries.wake_if_due(now, settings.batch_size) == settings.batch_size
            )
            budget = DispatchBudget(store, settings, state.capacity, state.throttle, now)
            state.budget = budget
            self._send_ready(budget)
        limit = state.event_limit or settings.batch_size
        intake = take_in(store, settings, state.blocked_keys, self._clock.now(), limit)
        if intake.routable:
            self._route(intake, budget)
        return DispatchResult(
            events=intake.claimed,
            outcomes=tuple(self._outcomes),
            outstanding=budget.outstanding.total(),
            ordered=self._ordered,
            more=self._more or intake.more,
        )

    def _send_ready(self, budget: DispatchBudget) -> None:
        deliveries, limit = self._store.deliveries, self._settings.batch_size
        choice = choose(self._store, budget, self._state.throttle, limit)
        self._more |= choice.more
        now = self._clock.now()
        if choice.delivery_ids and not self._lease_lost():
            token = new_token(now)
            self._publish(
                deliveries.claim_if_ready(choice.delivery_ids, token, now + self._claim_time)
            )
        for endpoint_id in choice.deleted_endpoints:
            self._more |= deliveries.fail_for_deleted_endpoint(endpoint_id, now, limit) == limit

    def _route(self, intake: Intake, budget: DispatchBudget) -> None:
        store, router, claim = self._store, self._state.router, intake.claim
        router.refresh(store, {item.tenant for item in intake.routable})
        room = _FAN_OUT_FACTOR * self._settings.batch_size
        routes: list[tuple[Routable, tuple[str, ...]]] = []
        for item in intake.routable:
            routes.append((item, router.route(store, item)))
            room -= len(routes[-1][1])
            if room <= 0:
                break
        self._state.event_limit = len(routes) if room <= 0 else None
        self._more |= room <= 0
        self._fan_out(routes, budget)
        routed = store.events.end_if_claimed(
            [item.document_id for item, to in routes if to], claim, Status.ROUTED
        )
        nowhere = [item.document_id for item, to in routes if not to]
        unrouted = store.events.end_if_claimed(nowhere, claim, Status.UNROUTED)
        store.events.end_if_claimed(
            [item.document_id for item in intake.routable[len(routes) :]], claim, Status.PENDING
        )
        store.stats.count("events", routed, outcome="routed")
        # Nobody has to listen to the outbox's own events, so those must not raise an alert.
        own = sum(item.exchange == SYSTEM_EXCHANGE for item, to in routes if not to)
        store.stats.count("events", max(0, unrouted - own), outcome="unrouted")

    def _fan_out(
        self, routes: list[tuple[Routable, tuple[str, ...]]], budget: DispatchBudget
    ) -> None:
        now = self._clock.now()
        documents = [
            new_delivery(item, endpoint_id, now, sole=item.first_claim and len(to) == 1)
            for item, to in routes
            for endpoint_id in to
        ]
        self._ordered = any(item.ordering_key is not None for item, to in routes if to)
        claims = self._claim_new(documents, budget)
        existing = self._store.deliveries.insert_if_new(documents)
        if existing:
            # An earlier claim made these. They may all be finished, with nothing more to come.
            self._store.deliveries.settle_again(existing, now)
        self._publish([claim for claim in claims if claim.delivery_id not in existing])

    def _claim_new(self, documents: list[DeliveryRow], budget: DispatchBudget) -> list[Claim]:
        """Claim at birth those whose endpoint has room and nothing older waiting."""
        throttle = self._state.throttle
        ready = [document for document in documents if is_ready(document)]
        if budget.free_slots > 0:
            budget.load({document["endpoint"] for document in ready} - throttle.backlogged)
        now = self._clock.now()
        if self._lease_lost():
            return []
        token, until = new_token(now), now + self._claim_time
        room = self._settings.batch_size - len(self._outcomes)
        claims: list[Claim] = []
        for document in ready:
            endpoint_id = document["endpoint"]
            if endpoint_id in throttle.backlogged:
                continue
            if len(claims) < room and budget.free_slots > 0 and budget.take(endpoint_id, 1):
                claims.append(claim_new(document, token, until))
            else:
                throttle.backlogged.add(endpoint_id)
                self._more = True  # the next pass finds out what the endpoint waits for
        return claims

    def _publish(self, claims: list[Claim]) -> None:
        if not claims:
            return
        errors = self._publisher.publish(claims)
        self._outcomes += [ClaimOutcome(claim, errors.get(claim.delivery_id)) for claim in claims]
        failed = [claim for claim in claims if claim.delivery_id in errors]
        self._state.failed_publishes = self._state.failed_publishes + 1 if failed else 0
        if not failed:
            return
        self._store.stats.count("publish_failures", len(failed))
        wait = backoff(self._state.failed_publishes, *_REPUBLISH_WAIT)
        try:
            due = self._clock.now() + timedelta(seconds=wait)
            self._store.deliveries.release_if_unstarted(failed, due)
        except PyMongoError as error:
            event_ids = [claim.event_id for claim in failed]
            raise OutcomeNotStored(event_ids, errors[failed[0].delivery_id], error) from error
