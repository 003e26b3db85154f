"""What an operator configures: exchanges, bindings and the Webhooq routes' queues."""

from collections.abc import Collection, Sequence
from datetime import datetime

from pymongo import UpdateOne

from outbox.model.topology import Binding, ExchangeType
from outbox.store.catalog.endpoints import serving
from outbox.store.collections import (
    BY_ID,
    Collections,
    Document,
    among,
    ids_under,
    insert_unless_taken,
    unset,
)
from outbox.store.paging import Found, Position, page_ascending

_NAMED = ("tenant", "name")
_BINDING = ("tenant", "source", "key", "endpoint", "exchange")


class ExchangeCatalog:
    def __init__(self, collections: Collections) -> None:
        self._exchanges = collections.exchanges

    def insert(self, tenant: str, name: str, kind: ExchangeType) -> bool:
        return insert_unless_taken(self._exchanges, {"tenant": tenant, "name": name, "type": kind})

    def types(self, tenant: str, names: Collection[str]) -> dict[str, ExchangeType]:
        found = self._exchanges.find({"tenant": tenant, "name": among(names)}) if names else ()
        return {row["name"]: ExchangeType(row["type"]) for row in found}

    def page(self, tenant: str, after: Position | None, limit: int) -> Found:
        return page_ascending(self._exchanges, "name", _NAMED, tenant, {}, after, limit)

    def count(self, tenant: str) -> int:
        return self._exchanges.count_documents({"tenant": tenant})

    def delete(self, tenant: str, name: str) -> bool:
        return self._exchanges.delete_one({"tenant": tenant, "name": name}).deleted_count == 1


class BindingCatalog:
    def __init__(self, collections: Collections) -> None:
        self._bindings = collections.bindings

    def add(self, tenant: str, bindings: Sequence[Binding], *, by_tenant: bool) -> list[Binding]:
        """Store those that are new, and return them."""
        owner = {"byTenant": True}
        if any(one.only is not None for one in bindings):
            owner["catalogued"] = True  # This stays, even if the administrator binds it again.
        update = {"$setOnInsert": owner} if by_tenant else {"$unset": unset("byTenant")}
        # Every field of the unique index is named, so the server retries a racing upsert.
        upserts = [UpdateOne(_exactly(tenant, one), update, upsert=True) for one in bindings]
        new = self._bindings.bulk_write(upserts).upserted_ids if upserts else None
        return [bindings[position] for position in new or ()]

    def find(self, tenant: str, binding: Binding) -> Document:
        return self._bindings.find_one(_exactly(tenant, binding)) or {}

    def remove(self, tenant: str, binding: Binding) -> bool:
        return self._bindings.delete_one(_exactly(tenant, binding)).deleted_count == 1

    def remove_to_endpoint(self, endpoint_id: str) -> None:
        self._bindings.delete_many({"endpoint": endpoint_id})

    def remove_around_exchange(self, tenant: str, name: str) -> None:
        self._bindings.delete_many({"tenant": tenant, "source": name})
        self._bindings.delete_many({"tenant": tenant, "exchange": name})

    def between_exchanges(self, tenant: str) -> dict[Binding, bool]:
        """Each binding between two exchanges, with whether a tenant's token made it."""
        found = self._bindings.find({"tenant": tenant, "exchange": {"$type": "string"}})
        return {
            Binding(row["source"], row["key"], exchange=row["exchange"]): row.get("byTenant", False)
            for row in found
        }

    def keys_of(self, tenant: str, source: str, endpoint_id: str) -> set[str]:
        query = {"tenant": tenant, "source": source, "endpoint": endpoint_id}
        return {row["key"] for row in self._bindings.find(query, ["key"]).hint("endpoint")}

    def sources_of(self, tenant: str, endpoint_ids: Collection[str]) -> set[str]:
        query = serving(tenant) | {"endpoint": among(endpoint_ids)}
        return set(self._bindings.distinct("source", query))

    def page(
        self,
        tenant: str,
        source: str | None,
        endpoint_ids: Collection[str] | None,
        after: Position | None,
        limit: int,
        hidden_ids: Collection[str] = (),
    ) -> Found:
        wanted = {
            "$nor": [{"endpoint": among(hidden_ids)}] if hidden_ids else None,
            "source": source,
            "endpoint": None if endpoint_ids is None else among(endpoint_ids),
        }
        query = {name: value for name, value in wanted.items() if value is not None}
        return page_ascending(self._bindings, "binding", _BINDING, tenant, query, after, limit)

    def count(self, tenant: str) -> int:
        return self._bindings.count_documents({"tenant": tenant})

    def count_of_tokens(self, tenant: str, *, portal: bool) -> int:
        """Count those that the tenant's portal made, or else those of its other tokens."""
        owner = {"byTenant": True, "catalogued": {"$exists": portal}}
        return self._bindings.count_documents({"tenant": tenant} | owner)


class QueueCatalog:
    def __init__(self, collections: Collections) -> None:
        self._queues = collections.named("queues")

    def insert(self, tenant: str, name: str, now: datetime) -> bool:
        return insert_unless_taken(self._queues, {"_id": f"{tenant}:{name}", "createdAt": now})

    def exists(self, tenant: str, name: str) -> bool:
        return self._queues.find_one({"_id": f"{tenant}:{name}"}) is not None

    def count(self, tenant: str) -> int:
        return self._queues.count_documents({"_id": ids_under(tenant)}, hint=BY_ID)

    def delete(self, tenant: str, name: str) -> bool:
        return self._queues.delete_one({"_id": f"{tenant}:{name}"}).deleted_count == 1


def _exactly(tenant: str, binding: Binding) -> Document:
    values = (tenant, binding.source, binding.key, binding.endpoint, binding.exchange)
    return dict(zip(_BINDING, values, strict=True))
