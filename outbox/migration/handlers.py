"""Keeps every event of a fanout exchange coming to the handlers that were declared on it.

In format 1 such an exchange ignored a handler's keys. Now they count, so the handler gets a
binding like one that an operator adds.

A handler's endpoint is not moved to every tenant here, since only the new code knows whether it
names `tenant="default"`. The worker that declares it moves it, with its id and its deliveries.
"""

from outbox.model.names import EVERY_TENANT
from outbox.model.topology import Binding, ExchangeType
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import ABSENT


def convert(store: Store, settings: Settings) -> None:
    collections = store.collections
    old = {"declared": True, "declaredIn": ABSENT, "key": {"$ne": "#"}}
    for row in collections.bindings.find(old):
        fanout = {"name": row["source"], "type": ExchangeType.FANOUT}
        if row["tenant"] != EVERY_TENANT:
            fanout["tenant"] = row["tenant"]
        for tenant in collections.exchanges.distinct("tenant", fanout):
            binding = Binding(row["source"], "#", endpoint=row["endpoint"])
            store.bindings.add(tenant, [binding], by_tenant=False)
            store.routes.changed(tenant)
