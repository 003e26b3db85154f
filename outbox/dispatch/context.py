"""What a poller's passes work with, and what they hand on to each other."""

from collections.abc import Callable
from dataclasses import dataclass

from outbox.dispatch.budget import DispatchBudget
from outbox.dispatch.endpoint_cache import EndpointCache
from outbox.dispatch.endpoint_turns import EndpointTurns
from outbox.dispatch.intake import Intake
from outbox.dispatch.marking import LateMarks
from outbox.dispatch.outlet import Outlet
from outbox.dispatch.pass_size import PassSize
from outbox.dispatch.result import Publisher
from outbox.dispatch.router import Router
from outbox.dispatch.tenant_turns import Partition, TenantTurns
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.clock import Clock
from outbox.store.monitoring.workers import Capacity


class DispatchState:
    """All of it may be lost or out of date: MongoDB has the truth."""

    def __init__(
        self, store: Store, capacity: Capacity, partition: Partition | None = None
    ) -> None:
        self.partition = partition or Partition()
        self.tenant_turns = TenantTurns(self.partition)
        self.pass_size = PassSize()
        self.intake = Intake(store)
        self.router = Router()
        self.late_marks = LateMarks(store)
        self.endpoints = EndpointCache(store)
        self.endpoint_turns = EndpointTurns()
        self.budget = DispatchBudget(capacity, self.partition.of)
        self.outlet = Outlet(store)
        # The last probe of each of these endpoints took the newest delivery.
        self.probed_newest: set[str] = set()


@dataclass(frozen=True, slots=True)
class Context:
    store: Store
    publisher: Publisher
    clock: Clock
    settings: Settings
    state: DispatchState
    # Once the lease is lost no delivery is claimed: the next poller may have used the same room.
    lease_lost: Callable[[], bool] = lambda: False
    # An endpoint that was read longer ago than this is read again.
    max_age: float = 0.0
    # Other tenants wait for these passes, so slow work is put off. In `outbox.testing` none do.
    is_shared: bool = False
