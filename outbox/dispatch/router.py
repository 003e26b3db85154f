"""Each tenant's routing table, kept for as long as its version stands."""

import time
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from outbox.model.names import EVERY_TENANT, SYSTEM_EXCHANGE, TEST_KEY_PREFIX
from outbox.routing import RoutingTable
from outbox.store import Store
from outbox.store.deliveries.rows import Routable

_MAX_TABLES = 10_000
# Covers a writer that died between changing a binding and raising the version.
_RELOAD_AFTER = 60.0


class _Loaded(NamedTuple):
    version: object
    at: float
    table: RoutingTable


class Router:
    def __init__(self) -> None:
        self._tables: OrderedDict[str, _Loaded] = OrderedDict()

    def refresh(self, store: Store, tenants: Collection[str]) -> None:
        """Call it after claiming: a binding made before an event was committed then routes it."""
        for tenant, version in store.routes.versions(tenants).items():
            now = time.monotonic()
            loaded = self._tables.get(tenant)
            if loaded is None or loaded.version != version or now - loaded.at > _RELOAD_AFTER:
                table = RoutingTable(store.routes.exchanges(tenant), store.routes.bindings(tenant))
                self._tables[tenant] = _Loaded(version, now, table)
            self._tables.move_to_end(tenant)
        while len(self._tables) > _MAX_TABLES:
            self._tables.popitem(last=False)

    def route(self, store: Store, event: Routable) -> tuple[str, ...]:
        if event.exchange == SYSTEM_EXCHANGE and event.routing_key.startswith(TEST_KEY_PREFIX):
            found = store.endpoints.load([event.routing_key.removeprefix(TEST_KEY_PREFIX)])
            return tuple(e.id for e in found.values() if e.tenant in (event.tenant, EVERY_TENANT))
        return self._tables[event.tenant].table.route(event.exchange, event.routing_key)
