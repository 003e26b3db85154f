"""Each tenant's routing table and filters, kept for as long as their version stands."""

import time
from collections import OrderedDict
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from outbox.endpoints.filters import Budget, OverBudget, passed_over
from outbox.endpoints.handler.declaring import declare_task_endpoint
from outbox.model.endpoint import Endpoint
from outbox.model.names import EVERY_TENANT, SYSTEM_EXCHANGE, TEST_KEY_PREFIX
from outbox.model.tasks import TASKS_TENANT
from outbox.routing import RoutingTable
from outbox.store import Store
from outbox.store.deliveries.rows import Routable
from outbox.threads import DaemonThreads

_MAX_TABLES = 10_000
# This covers a writer that died between changing a binding and raising the version.
_RELOAD_AFTER = 60.0


class Route(NamedTuple):
    event: Routable
    endpoint_ids: tuple[str, ...]
    filtered_by: tuple[str, ...] = ()  # These endpoints were bound, but their filters said no.


class _Loaded(NamedTuple):
    version: object
    at: float
    table: RoutingTable
    filtering: Mapping[str, Endpoint]


class _SlowVerdict(NamedTuple):
    question: tuple[str, object]  # The event's identity, and the version of its tenant's routes.
    answer: Future[list[str]]  # The endpoints that said no.


class Router:
    def __init__(self) -> None:
        self._tables: OrderedDict[str, _Loaded] = OrderedDict()
        self._threads = DaemonThreads("outbox-filter")
        self._slow: dict[str, _SlowVerdict] = {}  # Each tenant has at most one.

    def refresh(self, store: Store, tenants: Collection[str]) -> None:
        """Read the routes of those tenants whose version has changed."""
        if TASKS_TENANT in tenants and TASKS_TENANT not in self._tables:
            declare_task_endpoint(store)  # An enqueued task then waits for a worker with the app.
        for tenant, version in store.routes.versions(tenants).items():
            now = time.monotonic()
            loaded = self._tables.get(tenant)
            if loaded is None or loaded.version != version or now - loaded.at > _RELOAD_AFTER:
                table = RoutingTable(store.routes.exchanges(tenant), store.routes.bindings(tenant))
                filtering = store.endpoints.with_filters(tenant)
                self._tables[tenant] = _Loaded(version, now, table, filtering)
            self._tables.move_to_end(tenant)
        while len(self._tables) > _MAX_TABLES:
            self._tables.popitem(last=False)

    def route(self, store: Store, event: Routable, budget: Budget | None) -> Route | None:
        """None if the event's filters take more time than its tenant has left in this pass."""
        if event.exchange == SYSTEM_EXCHANGE and event.routing_key.startswith(TEST_KEY_PREFIX):
            found = store.endpoints.load([event.routing_key.removeprefix(TEST_KEY_PREFIX)]).values()
            return Route(
                event, tuple(e.id for e in found if e.tenant in (event.tenant, EVERY_TENANT))
            )
        loaded = self._tables[event.tenant]
        bound, distrusting = loaded.table.reach(event)
        if not loaded.filtering:
            return Route(event, bound, distrusting)
        slow = self._slow.get(event.tenant)
        if slow and slow.question == (event.identity, loaded.version):
            if not slow.answer.done():
                return None
            refusing = set(self._slow.pop(event.tenant).answer.result())
        else:
            try:
                refusing = set(passed_over(event.body, self._filtering(event), budget))
            except OverBudget:
                return None
        return Route(
            event,
            tuple(id_ for id_ in bound if id_ not in refusing),
            (*distrusting, *sorted(refusing)),
        )

    def judge_aside(self, event: Routable) -> Future[list[str]]:
        """Apply the filters of an event that is too slow for any pass, on a thread of their own."""
        slow = self._slow.get(event.tenant)
        if slow is None or slow.answer.done():
            answer = self._threads.submit(partial(passed_over, event.body, self._filtering(event)))
            question = (event.identity, self._tables[event.tenant].version)
            self._slow[event.tenant] = slow = _SlowVerdict(question, answer)
        return slow.answer

    def _filtering(self, event: Routable) -> list[Endpoint]:
        loaded = self._tables[event.tenant]
        bound = loaded.table.reach(event).endpoint_ids
        return [loaded.filtering[id_] for id_ in bound if id_ in loaded.filtering]
