"""Converts the webhooks and the handlers of format 1."""

from outbox.endpoints.urls import MASK, parse_webhook_url
from outbox.errors import InvalidInput
from outbox.model.endpoint import Kind
from outbox.model.names import EVERY_TENANT
from outbox.model.topology import Binding, ExchangeType
from outbox.store import Store
from outbox.store.collections import ABSENT


def mask_url_tokens(store: Store) -> None:
    """Release 0.1 showed the tokens in a URL's path. Requests go to the URL in `sealed`."""
    endpoints = store.collections.endpoints
    for row in endpoints.find({"kind": Kind.WEBHOOK, "target.url": {"$type": "string"}}):
        shown = row["target"]["url"]
        try:
            masked = parse_webhook_url(shown).masked
        except InvalidInput:  # It was edited by hand, or its masks took it over the length limit.
            masked = MASK
        if masked != shown:
            unchanged = {"_id": row["_id"], "target.url": shown}
            endpoints.update_one(unchanged, {"$set": {"target.url": masked}})


def bind_fanout_handlers(store: Store) -> None:
    """Keep every event of a fanout exchange coming to the handlers that were declared on it.

    In format 1 such an exchange ignored a handler's keys. Now they count, so the handler gets a
    binding like one that an operator adds.

    A handler's endpoint is not moved to every tenant here, since only the new code knows whether it
    names `tenant="default"`. The worker that declares it moves it, with its id and its deliveries.
    """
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
