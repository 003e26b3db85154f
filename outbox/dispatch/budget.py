"""How many more deliveries each endpoint may be sent right now."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime

from outbox.handlers import handler_key
from outbox.model.endpoint import Endpoint, Kind
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity

# A rate-limited endpoint saves up this many seconds of its rate, and at least one delivery.
_BURST = 0.1


@dataclass(slots=True)
class Throttle:
    """What a leader remembers between passes. Losing it is harmless."""

    # Endpoints take turns in the order of their ids. This one had the last.
    turn: str = ""
    # Endpoints that had more ready deliveries than they could be sent.
    backlogged: set[str] = field(default_factory=set)
    # Endpoints that were given all the room they had.
    filled: set[str] = field(default_factory=set)
    # Endpoints that are not worth a look before a time on the monotonic clock.
    resting: dict[str, float] = field(default_factory=dict)
    # For rate limits: the time on the monotonic clock at which the next delivery is earned.
    earned_at: dict[str, float] = field(default_factory=dict)

    def forget_the_past(self, now: float) -> None:
        self.resting = {id_: until for id_, until in self.resting.items() if until > now}
        self.earned_at = {id_: at for id_, at in self.earned_at.items() if at > now - _BURST}


class DispatchBudget:
    """Only the leader claims, so these limits hold across all workers.

    For the same reason, one that is used again can only overestimate the open claims.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        capacity: Capacity,
        throttle: Throttle,
        now: datetime,
    ) -> None:
        self._store = store
        self._settings = settings
        self._capacity = capacity
        self._pace = throttle
        self.move_to(now)
        self._endpoints: dict[str, Endpoint | None] = {}
        self.outstanding: Counter[str] = Counter()
        self.free_slots = capacity.slots
        for endpoint_id, worker, claims in store.delivery_queries.outstanding():
            self.outstanding[endpoint_id] += claims
            # What a dead worker had started takes no slot from the living.
            if worker is None or worker in capacity.workers:
                self.free_slots -= claims

    def move_to(self, now: datetime) -> None:
        self._now = now
        self._monotonic = time.monotonic()
        self._pace.forget_the_past(self._monotonic)

    def load(self, endpoint_ids: Iterable[str]) -> None:
        if unknown := set(endpoint_ids) - self._endpoints.keys():
            found = self._store.endpoints.load(unknown, with_target=False)
            self._endpoints.update({id_: found.get(id_) for id_ in unknown})

    def endpoint(self, endpoint_id: str) -> Endpoint | None:
        return self._endpoints[endpoint_id]

    def full(self) -> Collection[str]:
        """Endpoints with a backlog that a search for ready deliveries should step over."""
        throttle = self._pace
        busy = throttle.filled & throttle.backlogged & self.outstanding.keys()
        self.load(busy)
        throttle.filled = {id_ for id_ in busy if not self._room(id_)}
        return throttle.filled | throttle.resting.keys()

    def take(self, endpoint_id: str, wanted: int) -> int:
        """Grant up to `wanted` claims on a loaded endpoint."""
        room = self._room(endpoint_id)
        granted = max(0, min(wanted, self.free_slots, room))
        if granted == room:
            self._pace.filled.add(endpoint_id)
        endpoint = self._endpoints[endpoint_id]
        if granted and endpoint:
            self.free_slots -= granted
            self.outstanding[endpoint_id] += granted
            if endpoint.rate_limit:
                earned_at = self._earned_at(endpoint) + granted / endpoint.rate_limit
                self._pace.earned_at[endpoint_id] = earned_at
        return granted

    def rest_if_waiting(self, endpoint_id: str) -> None:
        """If only time can give the endpoint more room, leave it alone for that time."""
        endpoint = self._endpoints[endpoint_id]
        if endpoint is None:
            return
        wait = self._settings.poll_interval
        if not self._is_closed(endpoint):
            if not endpoint.rate_limit:
                return
            wait = min(wait, self._earned_at(endpoint) - self._monotonic)
        if wait > 0:
            self._pace.resting[endpoint_id] = self._monotonic + wait

    def _is_closed(self, endpoint: Endpoint) -> bool:
        return (
            endpoint.is_held(self._now)
            or (endpoint.probe_at is not None and endpoint.probe_at > self._now)
            or (
                endpoint.kind is Kind.HANDLER
                and handler_key(endpoint.tenant, endpoint.name) not in self._capacity.handlers
            )
        )

    def _room(self, endpoint_id: str) -> int:
        endpoint = self._endpoints[endpoint_id]
        if endpoint is None or self._is_closed(endpoint):
            return 0
        cap = endpoint.max_concurrency if endpoint.probe_at is None else 1
        room = cap - self.outstanding[endpoint_id]
        if endpoint.rate_limit:
            saved = (self._monotonic - self._earned_at(endpoint)) * endpoint.rate_limit
            room = min(room, int(saved + 1) if saved >= 0 else 0)
        return max(room, 0)

    def _earned_at(self, endpoint: Endpoint) -> float:
        return self._pace.earned_at.get(endpoint.id, self._monotonic - _BURST)
