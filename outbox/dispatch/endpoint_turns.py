"""Whose ready deliveries are claimed next: turns go to tenants first, then to their endpoints."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from itertools import islice

from outbox.dispatch.budget import DispatchBudget
from outbox.model.endpoint import Endpoint

# One pass asks for the deliveries of at most this many endpoints, and at least this many of each.
MAX_ENDPOINTS = 100
_SHORTEST_TURN = 10
_GATHER_FOR = 0.06

Load = Callable[[Iterable[str]], Mapping[str, Endpoint | None]]


class EndpointTurns:
    """The endpoints that have ready deliveries. The routing thread adds to them too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each tenant, next first: its endpoints, next first, and when each was last added.
        self._tenants: dict[str, dict[str, float]] = {}
        # These endpoints wait for time alone, and are not worth a look before a monotonic time.
        self.resting: dict[str, float] = {}
        # Until a monotonic time, these endpoints get more only once half of their cap is free.
        self._gathering: dict[str, float] = {}

    def __contains__(self, endpoint: Endpoint) -> bool:
        return endpoint.id in self._tenants.get(endpoint.tenant, ())

    def wait_for_workers(self) -> bool:
        """Whether some endpoint would get more if a claim ended."""
        with self._lock:
            return any(id_ not in self.resting for own in self._tenants.values() for id_ in own)

    def add(self, tenant: str, endpoint_id: str) -> None:
        with self._lock:
            self._tenants.setdefault(tenant, {})[endpoint_id] = time.monotonic()

    def remove(self, tenant: str, endpoint_id: str, unless_added_since: float) -> None:
        with self._lock:
            own = self._tenants.get(tenant, {})
            if own.get(endpoint_id, 0) < unless_added_since:
                own.pop(endpoint_id, None)
            if not own:
                self._tenants.pop(tenant, None)

    def to_back(self, endpoint: Endpoint) -> None:
        with self._lock:
            if endpoint.id in (own := self._tenants.get(endpoint.tenant, {})):
                own[endpoint.id] = own.pop(endpoint.id)
                self._tenants[endpoint.tenant] = self._tenants.pop(endpoint.tenant)

    def gather(self, endpoint_id: str) -> None:
        """Each pass costs a dozen calls down the line, so let room collect before the next."""
        self._gathering[endpoint_id] = time.monotonic() + _GATHER_FOR

    def _rest(self, endpoint: Endpoint, seconds: float) -> None:
        """It also gives up its place, or thousands that are closed would hide those behind them."""
        if seconds > 0:
            self.resting[endpoint.id] = time.monotonic() + seconds
            with self._lock:
                own = self._tenants[endpoint.tenant]
                own[endpoint.id] = own.pop(endpoint.id)

    def plan(
        self, budget: DispatchBudget, load: Load, now: datetime, batch: int, tick: float
    ) -> dict[str, int]:
        """Return how many deliveries to read for each endpoint, in the order of their turns."""
        self.resting = {id_: at for id_, at in self.resting.items() if at > time.monotonic()}
        self._gathering = {id_: at for id_, at in self._gathering.items() if at > time.monotonic()}
        awake = self._awake(budget)
        endpoints = load(id_ for own in awake.values() for id_ in own)
        open_ones: list[list[tuple[Endpoint, int]]] = []
        for tenant, ids in awake.items():
            rooms = []
            for id_ in ids:
                if (endpoint := endpoints[id_]) is None:
                    self.remove(tenant, id_, float("inf"))
                elif room := budget.room_at(endpoint, now):
                    if id_ not in self._gathering or 2 * room >= endpoint.max_concurrency:
                        rooms.append((endpoint, room))
                elif budget.is_closed(endpoint, now):
                    self._rest(endpoint, tick)
                else:
                    self._rest(endpoint, min(tick, budget.throttle.wait(endpoint)))
            if rooms:
                open_ones.append(rooms)
        del open_ones[MAX_ENDPOINTS:]
        wanted: dict[str, int] = {}
        for position, rooms in enumerate(open_ones):
            # What an earlier tenant leaves of its share goes to the later ones.
            tenants_left = len(open_ones) - position
            share = max(_SHORTEST_TURN, (batch - sum(wanted.values())) // tenants_left)
            left = min(share, budget.room_for(rooms[0][0].tenant))
            del rooms[max(1, (MAX_ENDPOINTS - len(wanted)) // tenants_left) :]
            for served, (endpoint, room) in enumerate(rooms):
                if left > 0:
                    turn = max(_SHORTEST_TURN, left // (len(rooms) - served))
                    wanted[endpoint.id] = min(room, left, turn)
                    left -= wanted[endpoint.id]
        return wanted

    def _awake(self, budget: DispatchBudget) -> dict[str, list[str]]:
        """The tenants that may take more, those that hold least first, and their next endpoints."""
        with self._lock:
            tenants = sorted(filter(budget.room_for, self._tenants), key=budget.held_by)
            # Each full endpoint has an open claim, so this many include all that a pass needs.
            return {
                tenant: list(
                    islice(
                        (id_ for id_ in self._tenants[tenant] if id_ not in self.resting),
                        budget.held_by(tenant) + 5 * MAX_ENDPOINTS,
                    )
                )
                for tenant in tenants
            }
