"""Endpoints as the leader and the workers read them."""

from collections.abc import Collection
from datetime import datetime

from bson import ObjectId
from pymongo import ReturnDocument
from pymongo.errors import DuplicateKeyError

from outbox.errors import ConfigurationError
from outbox.handlers import Handler
from outbox.model.endpoint import Endpoint, Kind, State
from outbox.store.collections import BY_ID, Collections, Document, among


def to_endpoint(document: Document) -> Endpoint:
    get = document.get
    return Endpoint(
        id=document["_id"],
        tenant=document["tenant"],
        name=document["name"],
        kind=Kind(document["kind"]),
        target=get("target", {}),
        sealed=get("sealed"),
        max_concurrency=document["maxConcurrency"],
        rate_limit=get("rateLimit"),
        block_on_failure=get("blockOnFailure", False),
        state=State(document["state"]),
        disabled_reason=get("disabledReason"),
        revision=document["revision"],
        created_at=get("createdAt"),
        failures=get("failures", 0),
        failing_since=get("failingSince"),
        last_error=get("lastError"),
        hold_until=get("holdUntil"),
        probe_at=get("probeAt"),
    )


def new_endpoint_id() -> str:
    return str(ObjectId())


class Endpoints:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def load(self, ids: Collection[str], *, with_target: bool = True) -> dict[str, Endpoint]:
        """Always from the database, so that a pause or a new secret holds at once."""
        if not ids:
            return {}
        fields = None if with_target else {"target": 0, "sealed": 0, "createdAt": 0}
        found = self._endpoints.find({"_id": among(ids)}, fields, batch_size=len(ids) + 1)
        return {document["_id"]: to_endpoint(document) for document in found.hint(BY_ID)}

    def declare_handler(self, handler: Handler, now: datetime) -> str:
        """Create or update the handler's endpoint, leave its state alone, and return its id."""
        query = {"tenant": handler.tenant, "name": handler.name}
        update = {
            "$set": {
                "target": {"function": handler.path, "transactional": handler.transactional},
                "maxConcurrency": handler.max_concurrency,
                "rateLimit": handler.rate_limit,
                "blockOnFailure": handler.block_on_failure,
            },
            "$inc": {"revision": 1},
        }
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
