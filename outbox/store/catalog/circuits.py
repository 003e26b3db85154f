"""What attempts teach about an endpoint: its failures, its circuit breaker, and its disabling."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple, TypedDict

from pymongo import ReturnDocument

from outbox.model.endpoint import Endpoint, State
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among, unset

_FAILURES = ["failures", "failingSince", "lastError", "probeAt"]
HEALTH_FIELDS = (*_FAILURES, "refusals", "excused")
_MAX_CHANGES = 10


class CircuitChange(TypedDict):
    """The circuit opened or closed, and no notice has said so yet."""

    id: str
    opened: bool


class Proof(NamedTuple):
    """A probe showed at this time that the endpoint works."""

    at: datetime
    excused: int  # This many older deliveries have failed since its last success.


class Circuits:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def note_answered(self, ids: Collection[str], change_id: str, now: datetime) -> None:
        """Clear the failures. An open circuit closes, and `provenAt` says when."""
        was_open = {"$and": "$probeAt"}
        change = {
            "provenAt": {"$cond": [was_open, now, "$provenAt"]},
            "circuitChanges": _with_change(was_open, {"id": change_id, "opened": False}),
        }
        query = {"_id": among(ids), "failures": PRESENT}
        self._endpoints.update_many(query, [{"$set": change}, {"$unset": _FAILURES}], hint=BY_ID)

    def note_succeeded(self, ids: Collection[str], change_id: str, now: datetime) -> None:
        """One read serves the usual case, in which there is nothing to clear."""
        marks = [{name: PRESENT} for name in ("failures", "refusals", "excused")]
        found = self._endpoints.find({"_id": among(ids), "$or": marks}, {"_id": 1}, hint=BY_ID)
        if marked := [row["_id"] for row in found]:
            self.note_answered(marked, change_id, now)
            cleared = unset("refusals", "excused", "lastError")
            self._endpoints.update_many({"_id": among(marked)}, {"$unset": cleared})

    def note_refusals(self, endpoint_id: str, count: int, error: str) -> None:
        update = {"$inc": {"refusals": count}, "$set": {"lastError": error}}
        self._endpoints.update_one({"_id": endpoint_id}, update)

    def proof(self, endpoint_id: str) -> Proof | None:
        """None if the endpoint's circuit is open, or has never closed again."""
        query = {"_id": endpoint_id, "provenAt": PRESENT, "probeAt": ABSENT}
        row = self._endpoints.find_one(query, {"provenAt": 1, "excused": 1})
        return Proof(row["provenAt"], row.get("excused", 0)) if row else None

    def note_excused(self, endpoint_id: str, count: int) -> None:
        self._endpoints.update_one({"_id": endpoint_id}, {"$inc": {"excused": count}})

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
        return Endpoint.from_document(document) if document else None

    def hold(self, endpoint_id: str, until: datetime) -> None:
        self._endpoints.update_one({"_id": endpoint_id}, {"$max": {"holdUntil": until}})

    def open_if_failing(
        self, endpoint_id: str, threshold: int, probe_at: datetime, change_id: str
    ) -> None:
        """Set the next probe's time, unless a success has cleared the failures meanwhile."""
        query = {"_id": endpoint_id, "failures": {"$gte": threshold}}
        changes = _with_change({"$not": "$probeAt"}, {"id": change_id, "opened": True})
        update = {"$set": {"probeAt": probe_at, "circuitChanges": changes}}
        self._endpoints.update_one(query, [update])

    def disable(self, endpoint: Endpoint, reason: str, announcement: str) -> bool:
        """Unless an operator has changed the endpoint since it gave cause."""
        query = {"_id": endpoint.id, "state": State.ACTIVE, "revision": endpoint.revision}
        change = {"state": State.DISABLED, "disabledReason": reason, "announce": announcement}
        return self._endpoints.update_one(query, {"$set": change}).matched_count == 1

    def unannounced(self, limit: int) -> list[tuple[Endpoint, str]]:
        found = self._endpoints.find({"announce": PRESENT}, limit=limit).hint("announce")
        return [(Endpoint.from_document(document), document["announce"]) for document in found]

    def mark_announced(self, endpoint_id: str, announcement: str) -> None:
        query = {"_id": endpoint_id, "announce": announcement}
        self._endpoints.update_one(query, {"$unset": unset("announce")})

    def unannounced_changes(self, limit: int) -> list[tuple[Endpoint, list[CircuitChange]]]:
        query = {"circuitChanges.id": PRESENT}
        found = self._endpoints.find(query, limit=limit, hint="circuit_changes")
        return [
            (Endpoint.from_document(document), document["circuitChanges"]) for document in found
        ]

    def mark_changes_announced(self, endpoint_id: str, changes: list[CircuitChange]) -> None:
        announced = {"circuitChanges": {"id": among(change["id"] for change in changes)}}
        self._endpoints.update_one({"_id": endpoint_id}, {"$pull": announced})


def _with_change(condition: Document, change: CircuitChange) -> Document:
    changes = {"$concatArrays": [{"$ifNull": ["$circuitChanges", []]}, [{"$literal": change}]]}
    return {"$cond": [condition, {"$slice": [changes, -_MAX_CHANGES]}, "$circuitChanges"]}
