"""How many more deliveries may be claimed right now: for each endpoint, and for each tenant.

Only the poller of an endpoint's partition claims for it, so caps and rates hold across all workers.
Between two counts the budget can only overestimate that poller's open claims.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from outbox.dispatch.endpoint_cache import EndpointCache
from outbox.dispatch.throttle import Throttle
from outbox.handlers import handler_key
from outbox.model.delivery import slots_for
from outbox.model.endpoint import Endpoint, Kind
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.queries import Outstanding
from outbox.store.monitoring.workers import Capacity

# A request cannot be taken back, so a tenth of the slots is kept for tenants that hold few.
RESERVE_SHARE = 10
# A tenant holds few while it has less than this share of what is left of the reserve.
_FEW_SHARE = 8
# Busy tenants may fill the broker's queue to this depth for each worker. Others wait behind that.
QUEUE_PER_WORKER = 250
# An older claim that nobody has started is taken for lost, and no longer counts as queued.
_QUEUED_FOR = timedelta(seconds=2)
_LATE_WRITE = timedelta(seconds=1)


@dataclass(slots=True)
class Grant:
    """The claims of one write. A count may miss them until that write has ended."""

    taken: list[tuple[Endpoint, int]] = field(default_factory=list)
    written_at: float = math.inf


class DispatchBudget:
    """The routing thread and the claiming thread share it."""

    def __init__(self, capacity: Capacity, partitions: int) -> None:
        self.capacity = capacity
        self.throttle = Throttle()
        self._partitions = partitions
        self._lock = threading.Lock()
        self._grants: list[Grant] = []
        self._open: Counter[str] = Counter()  # Claims, by endpoint.
        self._held: Counter[str | None] = Counter()  # Slots, by tenant.
        self._free = self._shared = 0  # All free slots, and those that busy tenants may take.
        self._has_large = False
        self._earliest_expiry: datetime | None = None

    @property
    def outstanding(self) -> int:
        with self._lock:
            return self._open.total()

    def held_by(self, tenant: str) -> int:
        return self._held[tenant]

    def recount(
        self, store: Store, settings: Settings, cache: EndpointCache, now: datetime, *, whole: bool
    ) -> None:
        """Read the open claims. Unless `whole`, skip what the last count has ruled out."""
        began, claim_time = time.monotonic(), timedelta(seconds=settings.claim_timeout)
        # Ended claims linger in the index. No open one expires before the earliest of the last
        # count, provided that every worker extends its claims by the same time.
        is_uniform = self.capacity.claim_timeouts == {settings.claim_timeout}
        since = self._earliest_expiry if is_uniform and not whole else None
        slot_bytes = settings.worker_bytes / settings.worker_slots
        groups = store.delivery_queries.outstanding(
            since, now + claim_time - _QUEUED_FOR, slot_bytes if whole or self._has_large else None
        )
        tenants = cache.tenants({group.endpoint_id for group in groups})
        with self._lock:
            self._grants = [grant for grant in self._grants if grant.written_at > began]
            expiries = [group.earliest_expiry for group in groups]
            # A write that is still under way may bring claims that expire earlier than these.
            earliest = min([*expiries, now + claim_time]) - _LATE_WRITE
            self._earliest_expiry = since if self._grants else earliest
            self._start_from(groups, tenants)

    def _start_from(self, groups: list[Outstanding], tenants: dict[str, str | None]) -> None:
        capacity, queued = self.capacity, 0
        self._open, self._held = Counter(), Counter()
        self._has_large = any(group.slots > group.claims for group in groups)
        for group in groups:
            self._open[group.endpoint_id] += group.claims
            # What a dead worker had started takes no slot from the living.
            if group.worker is None or group.worker in capacity.workers:
                self._held[tenants[group.endpoint_id]] += group.slots
            queued += group.recent if group.worker is None else 0
        self._free = capacity.slots - self._held.total()
        shared = self._free - capacity.slots // RESERVE_SHARE
        if capacity.workers:
            shared = min(shared, QUEUE_PER_WORKER * len(capacity.workers) - queued)
        # The other pollers see the same free slots, so each takes only its part at a time.
        self._shared = math.ceil(shared / self._partitions)
        for grant in self._grants:
            for endpoint, slots in grant.taken:
                self._charge(endpoint, slots)

    @contextmanager
    def granting(self) -> Iterator[Grant]:
        """The block takes claims with `take`, and writes them before it ends."""
        grant = Grant()
        try:
            yield grant
        finally:
            grant.written_at = time.monotonic()

    def take(
        self, grant: Grant, settings: Settings, endpoint: Endpoint, size: int, now: datetime
    ) -> bool:
        """Grant one claim on a delivery of `size` bytes, if there is room for it."""
        slots = slots_for(size, settings.worker_bytes, settings.worker_slots)
        with self._lock:
            if not self.room_at(endpoint, now) or not self._fits(endpoint.tenant, slots):
                return False
            if not grant.taken:
                self._grants.append(grant)
            grant.taken.append((endpoint, slots))
            self._charge(endpoint, slots)
            self.throttle.spend(endpoint)
        return True

    def room_at(self, endpoint: Endpoint, now: datetime) -> int:
        """How many more claims the endpoint's cap, rate and health allow."""
        if self.is_closed(endpoint, now):
            return 0
        cap = endpoint.max_concurrency if endpoint.probe_at is None else 1
        return max(0, min(cap - self._open[endpoint.id], self.throttle.available(endpoint)))

    def room_for(self, tenant: str) -> int:
        """How many more slots the tenant may take."""
        return max(0, self._shared, self._of_the_reserve(tenant))

    def is_closed(self, endpoint: Endpoint, now: datetime) -> bool:
        return (
            endpoint.is_held(now)
            or (endpoint.probe_at is not None and endpoint.probe_at > now)
            or (
                endpoint.kind == Kind.HANDLER
                and handler_key(endpoint.tenant, endpoint.name) not in self.capacity.handlers
            )
        )

    def _fits(self, tenant: str, slots: int) -> bool:
        """A tenant that holds few may take one more delivery of any size that the workers can."""
        return slots <= self._shared or (self._of_the_reserve(tenant) > 0 and slots <= self._free)

    def _of_the_reserve(self, tenant: str) -> int:
        reserve = min(self._free, self.capacity.slots // RESERVE_SHARE)
        return min(max(1, reserve // _FEW_SHARE) - self._held[tenant], self._free)

    def _charge(self, endpoint: Endpoint, slots: int) -> None:
        self._open[endpoint.id] += 1
        self._held[endpoint.tenant] += slots
        self._free -= slots
        self._shared -= slots
        self._has_large |= slots > 1
