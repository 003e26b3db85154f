"""What attempts teach about an endpoint: its failures, its circuit breaker, and its disabling."""

from collections.abc import Collection
from datetime import datetime

from pymongo import ReturnDocument

from outbox.model.endpoint import Endpoint, State
from outbox.store.catalog.endpoints import to_endpoint
from outbox.store.collections import PRESENT, Collections, among, unset

HEALTH_FIELDS = ("failures", "failingSince", "lastError", "probeAt")


class Circuits:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def note_healthy(self, ids: Collection[str]) -> None:
        self._endpoints.update_many({"_id": among(ids)}, {"$unset": unset(*HEALTH_FIELDS)})

    def note_failures(
        self, endpoint_id: str, count: int, error: str, now: datetime
    ) -> Endpoint | None:
        update = {
            "$inc": {"failures": count},
            "$min": {"failingSince": now},
            "$set": {"lastError": error},
        }
        document = self._endpoints.find_one_and_update(
            {"_id": endpoint_id}, update, return_document=ReturnDocument.AFTER
        )
        return to_endpoint(document) if document else None

    def hold(self, endpoint_id: str, until: datetime) -> None:
        self._endpoints.update_one({"_id": endpoint_id}, {"$max": {"holdUntil": until}})

    def open_circuit(self, endpoint_id: str, threshold: int, probe_at: datetime) -> None:
        """Unless a success has cleared the failures meanwhile."""
        query = {"_id": endpoint_id, "failures": {"$gte": threshold}}
        self._endpoints.update_one(query, {"$set": {"probeAt": probe_at}})

    def disable(self, endpoint: Endpoint, reason: str, announcement: str) -> bool:
        """Unless an operator has changed the endpoint since it gave cause."""
        query = {"_id": endpoint.id, "state": State.ACTIVE, "revision": endpoint.revision}
        change = {"state": State.DISABLED, "disabledReason": reason, "announce": announcement}
        return self._endpoints.update_one(query, {"$set": change}).matched_count == 1

    def unannounced(self, limit: int) -> list[tuple[Endpoint, str]]:
        found = self._endpoints.find({"announce": PRESENT}, limit=limit).hint("announce")
        return [(to_endpoint(document), document["announce"]) for document in found]

    def mark_announced(self, endpoint_id: str, announcement: str) -> None:
        query = {"_id": endpoint_id, "announce": announcement}
        self._endpoints.update_one(query, {"$unset": unset("announce")})
