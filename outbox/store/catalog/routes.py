"""Exchanges and bindings as the leader reads them, and the version that says when they changed."""

from collections.abc import Collection
from functools import cache

from bson import ObjectId
from pymongo import DeleteMany, UpdateOne

from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint
from outbox.model.names import EVERY_TENANT
from outbox.model.topology import Binding, ExchangeType
from outbox.store.catalog.event_types import EventTypeCatalog
from outbox.store.collections import Collections, Document, among

_VERSION = "routing:"


class Routes:
    def __init__(self, collections: Collections) -> None:
        self._meta = collections.meta
        self._exchanges = collections.exchanges
        self._bindings = collections.bindings
        self._endpoints = collections.endpoints
        self._event_types = EventTypeCatalog(collections)

    def changed(self, tenant: str) -> None:
        """Call it after every write to exchanges or bindings, and before reporting success."""
        update = {"$set": {"version": ObjectId()}}
        self._meta.update_one({"_id": _VERSION + tenant}, update, upsert=True)

    def forget(self, tenant: str) -> None:
        """For a tenant that has no routes left. Having no version is a change of version too."""
        self._meta.delete_one({"_id": _VERSION + tenant})

    def versions(self, tenants: Collection[str]) -> dict[str, object]:
        """A value for each tenant that differs whenever its routes may."""
        query = {"_id": among(_VERSION + tenant for tenant in (*tenants, EVERY_TENANT))}
        found = {
            row["_id"].removeprefix(_VERSION): row["version"] for row in self._meta.find(query)
        }
        return {tenant: (found.get(tenant), found.get(EVERY_TENANT)) for tenant in tenants}

    def exchanges(self, tenant: str) -> dict[str, ExchangeType]:
        found = self._exchanges.find({"tenant": tenant})
        return {row["name"]: ExchangeType(row["type"]) for row in found}

    def bindings(self, tenant: str) -> list[Binding]:
        """The tenant's own bindings, and those of the endpoints for every tenant."""
        fields = ("source", "key", "endpoint", "exchange", "catalogued", "declared", "byTenant")
        query: Document = {"tenant": among([tenant, EVERY_TENANT])}
        found = list(self._bindings.find(query, {"_id": 0} | dict.fromkeys(fields, 1)))
        theirs = set()
        if any(row.get("exchange") and row.get("byTenant") for row in found):
            query = {"tenant": tenant, "kind": among(CUSTOMER_KINDS)}
            theirs = set(self._endpoints.distinct("_id", query))
        catalogue = cache(self._event_types.keys)
        guarded = self._endpoints.distinct(
            "_id", {"tenant": EVERY_TENANT, "target.ownEventsOnly": True}
        )
        return [
            Binding(
                only=catalogue() if row.pop("catalogued", False) else None,
                own_events_only=row.get("endpoint") in guarded,
                by_token=row.pop("byTenant", False),
                to_tenant=row.get("endpoint") in theirs,
                **row,
            )
            for row in found
        ]

    def ensure_exchange(self, tenant: str, name: str, type_: ExchangeType) -> None:
        """An exchange that exists keeps its type."""
        query = {"tenant": tenant, "name": name}
        self._exchanges.update_one(query, {"$setOnInsert": {"type": type_}}, upsert=True)

    def replace_declared(self, endpoint: Endpoint, keys: Collection[tuple[str, str]]) -> None:
        """Make the bindings that `@handler` owns match these exchanges and keys.

        An operator's own bindings stay, and so do those that a later revision has declared.
        """
        mine = {"tenant": endpoint.tenant, "endpoint": endpoint.id, "exchange": None}
        update = {"$setOnInsert": {"declared": True}, "$max": {"declaredIn": endpoint.revision}}
        # Every field of the unique index is named, so the server retries a racing upsert.
        wanted = [
            UpdateOne(mine | {"source": source, "key": key}, update, upsert=True)
            for source, key in keys
        ]
        earlier = {"declared": True, "declaredIn": {"$not": {"$gte": endpoint.revision}}}
        self._bindings.bulk_write([*wanted, DeleteMany({"endpoint": endpoint.id} | earlier)])
        self.changed(endpoint.tenant)
