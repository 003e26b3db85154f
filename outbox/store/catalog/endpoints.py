"""The endpoints' documents. `circuits`, `allowances` and `backfills` keep their parts of them."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pymongo import ReturnDocument
from pymongo.errors import DuplicateKeyError

from outbox.errors import ConfigurationError, Conflict
from outbox.handlers import Handler
from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint, Kind, State, stored_limits
from outbox.model.ids import next_id
from outbox.model.names import EVERY_TENANT
from outbox.model.tasks import TASKS_TENANT
from outbox.store.catalog.circuits import HEALTH_FIELDS
from outbox.store.collections import (
    BY_ID,
    PRESENT,
    Collections,
    Document,
    among,
    insert_unless_taken,
    unset,
)
from outbox.store.monitoring.health import UNWELL
from outbox.store.paging import Found, Position, page_ascending

_LONG_OPTIONS = ("options.transform", "options.tls.ca", "options.tls.clientCert")
_WITHOUT_TARGET = dict.fromkeys(
    ("target", "sealed", "createdAt", "declarations", *_LONG_OPTIONS), 0
)


def new_endpoint_id() -> str:
    return str(next_id())


class Endpoints:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    # What the pollers and the workers need.

    def load(self, ids: Collection[str], *, with_target: bool = True) -> dict[str, Endpoint]:
        """A worker calls this for each start, so a pause or a new secret holds at once."""
        if not ids:
            return {}
        fields = None if with_target else _WITHOUT_TARGET
        found = self._endpoints.find({"_id": among(ids)}, fields, batch_size=len(ids) + 1)
        return {document["_id"]: Endpoint.from_document(document) for document in found.hint(BY_ID)}

    def all(self) -> Iterator[Endpoint]:
        """Every tenant's endpoints, with their sealed secrets but without their targets."""
        return map(Endpoint.from_document, self._endpoints.find({}, {"target": 0}))

    def with_filters(self, tenant: str) -> dict[str, Endpoint]:
        """The endpoints with a filter that the tenant's events can reach, without their targets."""
        query = {"tenant": among([tenant, EVERY_TENANT]), "options.filter": PRESENT}
        found = self._endpoints.find(query, _WITHOUT_TARGET).hint("tenant")
        return {document["_id"]: Endpoint.from_document(document) for document in found}

    def note_problem(self, endpoint_id: str, problem: str | None) -> None:
        """Say why a worker cannot send to the endpoint, or with None that one could."""
        update = {"$set": {"problem": problem}} if problem else {"$unset": unset("problem")}
        self._endpoints.update_one({"_id": endpoint_id}, update)

    def ensure_handler(self, handler: Handler, now: datetime) -> str:
        """Create the handler's endpoint unless it exists, and return its id."""
        query = {"tenant": handler.tenant, "name": handler.name}
        # A customer's endpoint makes way, or its name would keep every worker from starting.
        aside = {"$set": {"name": f"{handler.name[:100]}-{new_endpoint_id()}"}}
        self._endpoints.update_one(query | {"byTenant": True}, aside | {"$inc": {"revision": 1}})
        created = {"_id": new_endpoint_id(), "kind": Kind.HANDLER, "state": State.ACTIVE}
        # Every field of the unique index is named, so the server retries a racing upsert.
        document = self._endpoints.find_one_and_update(
            query,
            {"$setOnInsert": created | {"createdAt": now, "revision": 0}},
            upsert=True,
            return_document=ReturnDocument.AFTER,
        )
        if document is None or document["kind"] != Kind.HANDLER:
            raise ConfigurationError(
                f"{handler.path} cannot be the handler {handler.name!r}, since an endpoint of "
                "another kind has that name: rename the handler, or delete that endpoint"
            )
        return str(document["_id"])

    def move_handler_to_every_tenant(self, tenant: str, name: str) -> None:
        """The endpoint keeps its id, and so its deliveries. Nothing moves if the name is taken."""
        query = {"tenant": tenant, "name": name, "kind": Kind.HANDLER}
        with suppress(DuplicateKeyError):
            self._endpoints.update_one(query, {"$set": {"tenant": EVERY_TENANT}})

    def redeclare(self, endpoint: Endpoint, declarations: Sequence[Any], fields: Document) -> None:
        """Store a handler's declarations and what follows from them, unless it has changed."""
        query = {"_id": endpoint.id, "revision": endpoint.revision}
        update = {"$set": fields | {"declarations": declarations}, "$inc": {"revision": 1}}
        self._endpoints.update_one(query, update)

    # What management needs.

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

    def get(self, endpoint_id: str) -> Endpoint | None:
        return self._find_one({"_id": endpoint_id})

    def find(self, tenant: str, name: str) -> Endpoint | None:
        return self._find_one({"tenant": tenant, "name": name})

    def find_in_portal(self, tenant: str, name: str) -> Endpoint | None:
        return self._find_one({"tenant": tenant, "portal": True, "portalName": name})

    def page(
        self,
        tenant: str,
        after: Position | None,
        limit: int,
        *,
        search: str | None = None,
        portal: bool = False,
        shared: bool = True,
        unwell: bool = False,
    ) -> Found:
        """`search` is a part of the name. `shared` includes the endpoints for every tenant."""
        query: Document = {} if shared else {"tenant": {"$ne": EVERY_TENANT}}
        if search:
            name = "portalName" if portal else "name"
            query[name] = {"$regex": re.escape(search), "$options": "i"}
        if portal:
            query["portal"] = True
        if unwell:
            query |= UNWELL
        index_keys = ("tenant", "name")
        return page_ascending(self._endpoints, "name", index_keys, tenant, query, after, limit)

    def count(self, tenant: str) -> int:
        return self._endpoints.count_documents({"tenant": tenant})

    def ids(self, tenant: str) -> list[str]:
        """The ids of the endpoints that the tenant's events can reach."""
        query = {"$or": [serving(tenant), {"tenant": TASKS_TENANT}]}
        return [row["_id"] for row in self._endpoints.find(query, {"_id": 1})]

    def ids_of_customer(self, tenant: str, *, portal: bool) -> frozenset[str]:
        """The tenant's webhooks and pull endpoints, or with `portal` those that it shows."""
        query = {"portal": True} if portal else {"kind": among(CUSTOMER_KINDS)}
        return frozenset(self._endpoints.distinct("_id", {"tenant": tenant} | query))

    def ids_for_every_tenant(self) -> list[str]:
        return self._endpoints.distinct("_id", {"tenant": EVERY_TENANT})

    def ids_of_deployment(self, tenant: str) -> set[str]:
        """The endpoints that the tenant's events reach, but its tokens do not control."""
        query = serving(tenant) | {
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
        cleared = unset(*HEALTH_FIELDS, "holdUntil", "disabledReason", "problem")
        update = {"$set": {"state": State.ACTIVE}, "$unset": cleared}
        return self._change({"_id": endpoint_id}, update)

    def delete(self, endpoint_id: str) -> None:
        self._endpoints.delete_one({"_id": endpoint_id})

    def _find_one(self, query: Document) -> Endpoint | None:
        document = self._endpoints.find_one(query)
        return Endpoint.from_document(document) if document else None

    def _change(self, query: Document, update: Document) -> Endpoint | None:
        document = self._endpoints.find_one_and_update(
            query, update | {"$inc": {"revision": 1}}, return_document=ReturnDocument.AFTER
        )
        return Endpoint.from_document(document) if document else None


def serving(tenant: str) -> Document:
    """Match what is the tenant's own, or is for every tenant."""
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
