"""Each tenant's routing table and filters, kept for as long as their version stands."""

import time
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from outbox.endpoints.filters import Budget, OverBudget, passed_over
from outbox.endpoints.handler.declaring import task_endpoints
from outbox.model.endpoint import Endpoint
from outbox.model.names import EVERY_TENANT, SYSTEM_EXCHANGE, TEST_KEY_PREFIX
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.routing import RoutingTable
from outbox.store import Store
from outbox.store.deliveries.rows import Routable

_MAX_TABLES = 10_000
# This covers a writer that died between changing a binding and raising the version.
_RELOAD_SECONDS = 60.0


class Route(NamedTuple):
    event: Routable
    endpoint_ids: tuple[str, ...]
    filtered_by: tuple[str, ...] = ()  # These endpoints were bound, but their filters said no.


class _Loaded(NamedTuple):
    version: object
    at: float
    table: RoutingTable
    filtering: Mapping[str, Endpoint]


class Router:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables: OrderedDict[str, _Loaded] = OrderedDict()
        # These endpoints said no, by the event's identity and the version of its tenant's routes.
        self._slow_verdicts: dict[tuple[str, object], list[str]] = {}

    def refresh(self, tenants: Collection[str]) -> None:
        """Read the routes of those tenants whose version has changed."""
        store = self._store
        for tenant, version in store.routes.versions(tenants).items() if tenants else ():
            now = time.monotonic()
            loaded = self._tables.get(tenant)
            if loaded is None or loaded.version != version or now - loaded.at > _RELOAD_SECONDS:
                table = RoutingTable(store.routes.exchanges(tenant), store.routes.bindings(tenant))
                filtering = store.endpoints.with_filters(tenant)
                self._tables[tenant] = _Loaded(version, now, table, filtering)
            self._tables.move_to_end(tenant)
        while len(self._tables) > _MAX_TABLES:
            self._tables.popitem(last=False)

    def route(self, event: Routable, budget: Budget) -> Route | None:
        """None if the event's filters take more steps than the budget has left."""
        if event.exchange == TASKS_EXCHANGE:
            return Route(event, task_endpoints(self._store, event))
        if event.exchange == SYSTEM_EXCHANGE and event.routing_key.startswith(TEST_KEY_PREFIX):
            found = self._store.endpoints.load([event.routing_key.removeprefix(TEST_KEY_PREFIX)])
            ours = (one.id for one in found.values() if one.tenant in (event.tenant, EVERY_TENANT))
            return Route(event, tuple(ours))
        loaded = self._tables[event.tenant]
        bound, own_events_only = loaded.table.reach(event)
        if not loaded.filtering:
            return Route(event, bound, own_events_only)
        if (refusing := self._slow_verdicts.pop((event.identity, loaded.version), None)) is None:
            try:
                refusing = passed_over(event.body, _filtering(loaded, bound), budget)
            except OverBudget:
                return None
        passed = tuple(sorted(set(bound).difference(refusing)))
        return Route(event, passed, (*own_events_only, *sorted(refusing)))

    def apply_slow_filters(self, event: Routable) -> None:
        """Take as long as the event's filters need, and keep the verdict for `route`."""
        loaded = self._tables[event.tenant]
        endpoints = _filtering(loaded, loaded.table.reach(event).endpoint_ids)
        self._slow_verdicts[event.identity, loaded.version] = passed_over(event.body, endpoints)


def _filtering(loaded: _Loaded, bound: Collection[str]) -> list[Endpoint]:
    return [loaded.filtering[id_] for id_ in bound if id_ in loaded.filtering]
