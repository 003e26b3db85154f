"""Endpoints as the leader and the workers read them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pymongo import ReturnDocument
from pymongo.errors import DuplicateKeyError

from outbox.errors import ConfigurationError
from outbox.handlers import Handler
from outbox.model.endpoint import Endpoint, Kind, State
from outbox.model.ids import next_id
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among, unset

_LONG_OPTIONS = ("options.transform", "options.tls.ca", "options.tls.clientCert")
_WITHOUT_TARGET = dict.fromkeys(
    ("target", "sealed", "createdAt", "declarations", *_LONG_OPTIONS), 0
)


def new_endpoint_id() -> str:
    return str(next_id())


class Endpoints:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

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
