"""The open claims, and whether one more fits its cap, its rate and the workers' slots.

This module does no I/O. Between two surveys it can only overestimate this poller's open claims.
"""

from collections import Counter
from dataclasses import dataclass, replace
from math import ceil, inf

from outbox.dispatch.commands import Lane, Surveyed, Waiting
from outbox.dispatch.turns import Turns
from outbox.model.delivery import slots_for
from outbox.model.endpoint import Endpoint
from outbox.model.hints import Ended
from outbox.model.tasks import digests_in
from outbox.settings import Settings
from outbox.store.deliveries.rows import lane_of
from outbox.store.monitoring.workers import Capacity
from outbox.store.shards import Partition

# A request cannot be taken back, so a tenth of the slots is kept in reserve: half of it for quiet
# tenants alone, and half for any quiet lane.
_RESERVE_SHARE = 10
_QUIET_SHARE = 8  # A tenant or lane is quiet if it holds less than 1/8 of the free reserve.
# Busy lanes may fill the broker's queue to this depth for each worker. Others wait behind that.
QUEUE_PER_WORKER = 250
# A full endpoint gets more once half its cap is free, or this long after a claim has ended. Else
# each claim that ends would be replaced alone, and no write would be shared.
_GATHER_SECONDS = 0.03
_LOST_AFTER_SECONDS = 2.0  # An older claim that nobody has started no longer counts as queued.


@dataclass(slots=True)
class OpenClaim:
    lane: Lane
    endpoint_id: str
    pool: str | None
    slots: int
    is_ordered: bool
    is_queued: bool
    tokens: tuple[str, ...] = ()
    written_at: float = inf  # A survey that began before this time may have missed the claim.


def _rate_key(endpoint: Endpoint) -> str:
    """A task has an endpoint for each of its queues, and one rate over them all."""
    return digests[1] if (digests := digests_in(endpoint.id)) else endpoint.id


class Room:
    def __init__(self, settings: Settings, partition: Partition, burst: float) -> None:
        self._settings, self._partition, self._burst = settings, partition, burst
        self._capacity = Capacity()
        self._claims: dict[str, OpenClaim] = {}
        self._open: Counter[str] = Counter()  # These are claims, by endpoint.
        self._held: Counter[str | None] = Counter()  # These are slots, by pool.
        self._slots: dict[str, int] = {}  # This poller may hold so many in each pool.
        self._queued = 0
        self._last_sent: dict[str, float] = {}  # Its rate let each endpoint's last claim go then.
        self._full_until: dict[str, float] = {}
        self.awaited: Counter[str] = Counter()  # Large deliveries wait for these slots, by pool.
        self.turns = Turns()

    def recount(self, survey: Surveyed, began: float) -> set[str]:
        """Returns the lanes in which a claim has ended without a hint, as a hand-back does."""
        claims = {id_: one for id_, one in self._claims.items() if one.written_at > began}
        self._capacity = capacity = survey.capacity
        queued_until = began + self._settings.claim_timeout - _LOST_AFTER_SECONDS
        for row in survey.claims:
            if (endpoint := survey.endpoints.get(row["endpoint"])) is None:
                continue
            lane = (endpoint.tenant, lane_of(endpoint.id, row["tenant"]))
            claim = self._new(endpoint, lane, row.get("size", 0), "line" in row)
            claim.tokens, claim.written_at = tuple(row.get("claimTokens", ())), -inf
            claim.is_queued &= "worker" not in row
            claim.is_queued &= row["claimExpiresAt"].timestamp() > queued_until
            if "worker" in row and not claim.pool and row["worker"] not in capacity.workers:
                claim.slots = 0  # What a dead worker had started takes no slot from the living.
            claims.setdefault(row["_id"], claim)
        ended = {one.lane[1] for id_, one in self._claims.items() if id_ not in claims}
        self._claims, self._open, self._held, self._queued = {}, Counter(), Counter(), 0
        self.turns.used.clear()
        for id_, claim in claims.items():
            self._add(id_, claim)
        self._slots = {pool: self._share_of(pool, held) for pool, held in survey.foreign.items()}
        self._last_sent = {id_: at for id_, at in self._last_sent.items() if at > began - 1000}
        self._full_until = {id_: at for id_, at in self._full_until.items() if self._open[id_]}
        return ended

    def held(self) -> dict[str, int]:
        return {pool: slots for pool, slots in self._held.items() if pool is not None}

    def is_closed(self, endpoint: Endpoint, now: float) -> bool:
        """Whether the endpoint takes nothing for now, however much room there is."""
        return self._closed_until(endpoint) > now

    def opens_at(self, endpoint: Endpoint, now: float) -> float:
        """When the endpoint takes its next claim, if none of its open ones ends meanwhile."""
        cap = endpoint.max_concurrency * endpoint.batch_size if endpoint.probe_at is None else 1
        if self._open[endpoint.id] >= cap:
            self._full_until[endpoint.id] = inf
            return inf
        if until := self._full_until.pop(endpoint.id, None):
            until = min(until, now + _GATHER_SECONDS)
            if until > now and 2 * self._open[endpoint.id] > cap:
                self._full_until[endpoint.id] = until
                return until
        return max(self._closed_until(endpoint), self._rate_allows_at(endpoint))

    def take(self, endpoint: Endpoint, lane: Lane, delivery: Waiting, now: float) -> bool:
        """Count a claim on the delivery, if the workers have slots for it."""
        claim = self._new(endpoint, lane, delivery.size, delivery.is_ordered)
        if not self._fits(claim):
            return False
        self._remove(delivery.delivery_id)  # The hint that its last claim ended was lost.
        self._add(delivery.delivery_id, claim)
        self.turns.serve(lane)
        if endpoint.rate_limit:
            allowed_at = self._rate_allows_at(endpoint)
            self._last_sent[_rate_key(endpoint)] = max(allowed_at, now - self._burst)
        return True

    def written(self, delivery_id: str, token: str, now: float) -> None:
        claim = self._claims[delivery_id]
        claim.tokens, claim.written_at = (token,), now

    def started(self, delivery_id: str) -> None:
        if (claim := self._claims.get(delivery_id)) and claim.is_queued:
            claim.is_queued = False
            self._queued -= 1

    def ended(self, hint: Ended) -> OpenClaim | None:
        """A late hint about an earlier claim of the same delivery frees nothing."""
        claim = self._claims.get(hint.delivery_id)
        if claim is None or hint.token not in claim.tokens:
            return None
        self._remove(hint.delivery_id)
        if hint.next_id and hint.next_id not in self._claims:
            self._add(hint.next_id, replace(claim, tokens=(hint.next_token,), is_queued=False))
        return claim

    def _new(self, endpoint: Endpoint, lane: Lane, size: int, is_ordered: bool) -> OpenClaim:
        pool, settings = self._capacity.pool_of(endpoint), self._settings
        slots = 1 if pool else slots_for(size, settings.worker_bytes, settings.worker_slots)
        slots = 0 if pool is None else slots
        is_queued = pool == "" and endpoint.batch_size == 1  # A batch waits in a worker, unstarted.
        return OpenClaim(lane, endpoint.id, pool, slots, is_ordered, is_queued)

    def _fits(self, claim: OpenClaim) -> bool:
        pool, used, workers = claim.pool or "", self.turns.used, len(self._capacity.workers)
        if pool not in self._slots:
            self._slots[pool] = self._share_of(pool, 0)
        free = self._slots[pool] - self._held[pool]
        reserve = 0 if pool else self._slots[pool] // _RESERVE_SHARE  # Tasks fill their pool.
        shared = free - reserve
        if claim.is_queued and workers:
            shared = min(shared, QUEUE_PER_WORKER * workers // self._partition.of - self._queued)
        if claim.slots <= shared - self.awaited[pool]:
            return True
        if claim.slots <= free and used[claim.lane[0]] < max(1, min(free, reserve) // _QUIET_SHARE):
            return True
        for_lanes = min(shared, 0) + reserve // 2
        if for_lanes > 0 and used[claim.lane] + claim.slots <= max(1, for_lanes // _QUIET_SHARE):
            return True
        self.awaited[pool] += claim.slots  # Smaller deliveries must not keep taking its room.
        return False

    def _share_of(self, pool: str, foreign: int) -> int:
        """The other pollers see the same free slots, so each takes only its part of them."""
        free = self._capacity.slots_in(pool) - foreign - self._held[pool]
        return self._held[pool] + ceil(free / self._partition.of)

    def _closed_until(self, endpoint: Endpoint) -> float:
        if self._capacity.pool_of(endpoint) is None or not endpoint.is_active:
            return inf
        if not (endpoint.hold_until or endpoint.probe_at):
            return -inf
        return max(time.timestamp() for time in (endpoint.hold_until, endpoint.probe_at) if time)

    def _rate_allows_at(self, endpoint: Endpoint) -> float:
        """The last claim is paid for at today's rate, so a changed limit holds at once."""
        rate = (endpoint.rate_limit or 0) * endpoint.batch_size
        return self._last_sent.get(_rate_key(endpoint), -inf) + 1 / rate if rate else -inf

    def _add(self, delivery_id: str, claim: OpenClaim) -> None:
        self._claims[delivery_id] = claim
        self._count(claim, 1)

    def _remove(self, delivery_id: str) -> None:
        if claim := self._claims.pop(delivery_id, None):
            self._count(claim, -1)

    def _count(self, claim: OpenClaim, sign: int) -> None:
        self._open[claim.endpoint_id] += sign
        self._held[claim.pool] += sign * claim.slots
        self._queued += sign * claim.is_queued
        self.turns.charge(claim.lane, sign * claim.slots)
