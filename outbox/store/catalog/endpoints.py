"""Endpoints as the leader and the workers read them."""

from collections.abc import Collection
from datetime import datetime

from bson import ObjectId
from pymongo import ReturnDocument
from pymongo.errors import DuplicateKeyError

from outbox.errors import ConfigurationError
from outbox.handlers import Handler
from outbox.model.endpoint import Endpoint, Kind, State, stored_limits
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among, unset

_LONG_OPTIONS = ("options.transform", "options.tls.ca", "options.tls.clientCert")
_WITHOUT_TARGET = dict.fromkeys(("target", "sealed", "createdAt", *_LONG_OPTIONS), 0)


def to_endpoint(document: Document) -> Endpoint:
    return Endpoint.from_document(document)


def new_endpoint_id() -> str:
    return str(ObjectId())


class Endpoints:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def load(self, ids: Collection[str], *, with_target: bool = True) -> dict[str, Endpoint]:
        """A worker calls this for each start, so a pause or a new secret holds at once."""
        if not ids:
            return {}
        fields = None if with_target else _WITHOUT_TARGET
        found = self._endpoints.find({"_id": among(ids)}, fields, batch_size=len(ids) + 1)
        return {document["_id"]: to_endpoint(document) for document in found.hint(BY_ID)}

    def with_filters(self, tenant: str) -> dict[str, Endpoint]:
        """The endpoints with a filter that the tenant's events can reach, without their targets."""
        query = {"tenant": among([tenant, EVERY_TENANT]), "options.filter": PRESENT}
        found = self._endpoints.find(query, _WITHOUT_TARGET).hint("tenant")
        return {document["_id"]: to_endpoint(document) for document in found}

    def note_problem(self, endpoint_id: str, problem: str | None) -> None:
        """Say why a worker cannot send to the endpoint, or with None that one could."""
        update = {"$set": {"problem": problem}} if problem else {"$unset": unset("problem")}
        self._endpoints.update_one({"_id": endpoint_id}, update)

    def declare_handler(
        self, handler: Handler, now: datetime, options: Document | None = None
    ) -> str:
        """Create or update the handler's endpoint, leave its state alone, and return its id."""
        query = {"tenant": handler.tenant, "name": handler.name}
        target = {"function": handler.path, "transactional": handler.transactional}
        update: Document = {
            "$set": {"target": target} | stored_limits(handler),
            "$inc": {"revision": 1},
        }
        if options:
            update["$set"]["options"] = options
        else:
            update["$unset"] = unset("options")
        created = {"_id": new_endpoint_id(), "state": State.ACTIVE, "createdAt": now}
        query["kind"] = Kind.HANDLER
        try:
            document = self._endpoints.find_one_and_update(
                query,
                update | {"$setOnInsert": created},
                upsert=True,
                return_document=ReturnDocument.AFTER,
            )
        except DuplicateKeyError:  # another worker was first, or the name is taken
            document = self._endpoints.find_one_and_update(query, update)
        if document is None:
            raise ConfigurationError(
                f"{handler.path} cannot be the handler {handler.name!r}, since an endpoint of "
                "another kind has that name: rename the handler, or delete that endpoint"
            )
        return str(document["_id"])
