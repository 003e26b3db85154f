"""What an operator configures: endpoints, exchanges, bindings and the Webhooq routes' queues."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime

from pymongo import ReturnDocument, UpdateOne
from pymongo.errors import DuplicateKeyError

from outbox.errors import Conflict
from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint, State, stored_limits
from outbox.model.names import EVERY_TENANT
from outbox.model.tasks import TASKS_TENANT
from outbox.model.topology import Binding, ExchangeType
from outbox.store.catalog.circuits import HEALTH_FIELDS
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


class EndpointCatalog:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def insert(self, endpoint: Endpoint, queue: str | None, *, by_tenant: bool = False) -> bool:
        """Returns False if the name is taken, or its name in the portal."""
        document = _configuration(endpoint) | {
            "_id": endpoint.id,
            "tenant": endpoint.tenant,
            "name": endpoint.name,
            "kind": endpoint.kind,
            "state": endpoint.state,
            "revision": endpoint.revision,
            "createdAt": endpoint.created_at,
        }
        document |= ({"queue": queue} if queue else {}) | ({"byTenant": True} if by_tenant else {})
        return insert_unless_taken(self._endpoints, document)

    def find(self, tenant: str, name: str) -> Endpoint | None:
        document = self._endpoints.find_one({"tenant": tenant, "name": name})
        return Endpoint.from_document(document) if document else None

    def find_in_portal(self, tenant: str, name: str) -> Endpoint | None:
        document = self._endpoints.find_one({"tenant": tenant, "portal": True, "portalName": name})
        return Endpoint.from_document(document) if document else None

    def page(
        self, tenant: str, after: Position | None, limit: int, query: Document | None = None
    ) -> Found:
        """`query` comes from `matching`."""
        return page_ascending(self._endpoints, "name", _NAMED, tenant, query or {}, after, limit)

    @staticmethod
    def matching(*, search: str | None, portal: bool, shared: bool) -> Document:
        """`search` is a part of the name. `shared` includes the endpoints for every tenant."""
        query: Document = {} if shared else {"tenant": {"$ne": EVERY_TENANT}}
        if search:
            query["portalName" if portal else "name"] = {
                "$regex": re.escape(search),
                "$options": "i",
            }
        return query | ({"portal": True} if portal else {})

    def count(self, tenant: str) -> int:
        return self._endpoints.count_documents({"tenant": tenant})

    def ids(self, tenant: str) -> list[str]:
        """The ids of the endpoints that the tenant's events can reach."""
        query = {"$or": [_serving(tenant), {"tenant": TASKS_TENANT}]}
        return [row["_id"] for row in self._endpoints.find(query, {"_id": 1})]

    def ids_for_every_tenant(self) -> list[str]:
        return self._endpoints.distinct("_id", {"tenant": EVERY_TENANT})

    def ids_of_deployment(self, tenant: str) -> set[str]:
        """The endpoints that the tenant's events reach, but its tokens do not control."""
        query = _serving(tenant) | {
            "$or": [{"tenant": EVERY_TENANT}, {"kind": {"$nin": CUSTOMER_KINDS}}]
        }
        return {row["_id"] for row in self._endpoints.find(query, {"_id": 1})}

    def of_queue(self, tenant: str, queue: str) -> list[Endpoint]:
        found = self._endpoints.find({"tenant": tenant, "queue": queue})
        return [Endpoint.from_document(document) for document in found]

    def reconfigure(self, endpoint: Endpoint) -> Endpoint | None:
        """Store its target and options, unless its revision has moved on since it was read."""
        query = {"_id": endpoint.id, "revision": endpoint.revision}
        cleared = unset("problem", *(() if endpoint.options else ["options"]))
        try:
            return self._change(query, {"$set": _configuration(endpoint), "$unset": cleared})
        except DuplicateKeyError:
            raise Conflict(
                f"the portal has just got another {endpoint.portal_name!r}: keep this one hidden"
            ) from None

    def pause(self, endpoint_id: str) -> Endpoint | None:
        update = {"$set": {"state": State.PAUSED}, "$unset": unset("disabledReason")}
        return self._change({"_id": endpoint_id}, update)

    def resume(self, endpoint_id: str) -> Endpoint | None:
        cleared = unset(*HEALTH_FIELDS, "holdUntil", "disabledReason", "refusals", "problem")
        update = {"$set": {"state": State.ACTIVE}, "$unset": cleared}
        return self._change({"_id": endpoint_id}, update)

    def delete(self, endpoint_id: str) -> None:
        self._endpoints.delete_one({"_id": endpoint_id})

    def _change(self, query: Document, update: Document) -> Endpoint | None:
        document = self._endpoints.find_one_and_update(
            query, update | {"$inc": {"revision": 1}}, return_document=ReturnDocument.AFTER
        )
        return Endpoint.from_document(document) if document else None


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
        query = _serving(tenant) | {"endpoint": among(endpoint_ids)}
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


def _serving(tenant: str) -> Document:
    return {} if tenant == EVERY_TENANT else {"tenant": among([tenant, EVERY_TENANT])}


def _configuration(endpoint: Endpoint) -> Document:
    target = {"target": dict(endpoint.target), "sealed": endpoint.sealed}
    options = {"options": dict(endpoint.options)} if endpoint.options else {}
    portal = {
        "portal": endpoint.portal,
        "portalName": endpoint.portal_name,
        "portalOptions": sorted(endpoint.portal_options),
    }
    return target | stored_limits(endpoint) | options | portal


def _exactly(tenant: str, binding: Binding) -> Document:
    values = (tenant, binding.source, binding.key, binding.endpoint, binding.exchange)
    return dict(zip(_BINDING, values, strict=True))
