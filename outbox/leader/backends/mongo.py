"""Leases in MongoDB: one document for each name, which is never deleted.

A write is conditional only on the slot that it changes, so a renewal never loses a race against
another slot. Candidates are changed inside the server, since hundreds may register at once.
"""

import contextvars
import re
from collections.abc import Callable
from typing import Any

import pymongo
from bson import CodecOptions, DatetimeConversion, DatetimeMS, Int64
from pymongo import ReadPreference, ReturnDocument, WriteConcern
from pymongo.database import Database
from pymongo.read_concern import ReadConcern

from outbox.errors import InvalidInput
from outbox.leader.backend import MAX_CANDIDATES, Candidate
from outbox.leader.backends.record import Document, Record, RecordLeases, to_milliseconds
from outbox.leader.options import checked_label
from outbox.leader.outcomes import T
from outbox.model.durations import Duration

_WITH_TIME = {"fencingNumber": True, "slots": True, "candidates": True, "now": "$$NOW"}


class MongoLeases(RecordLeases):
    """Leases that survive a failover: majority writes, and the server's clock.

    `timeout` bounds each call. The constructor opens no connection.
    """

    def __init__(
        self, db: Database[Any], *, collection: str = "outbox_leases", timeout: Duration = 5
    ) -> None:
        if not isinstance(db, Database):
            raise InvalidInput(
                f"MongoLeases got a {type(db).__name__}: pass a database of PyMongo's blocking "
                'client, such as MongoClient(url)["shop"], also for the asyncio forms'
            )
        super().__init__(timeout)
        self._leases = db.get_collection(
            checked_label("collection", collection),
            codec_options=CodecOptions[Document](
                datetime_conversion=DatetimeConversion.DATETIME_MS
            ),
            read_preference=ReadPreference.PRIMARY,
            read_concern=ReadConcern("local"),
            write_concern=WriteConcern("majority"),
        )

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        update = _registration(node, candidate_time, succeeded)
        found = self._bounded(
            lambda: self._leases.find_one_and_update(
                {"_id": name}, update, _WITH_TIME, upsert=True, return_document=ReturnDocument.AFTER
            )
        )
        return _record(found).candidates() if found else []

    def withdraw(self, name: str, *, node: str) -> None:
        removal = {"$pull": {"candidates": {"node": node}}}
        self._bounded(lambda: self._leases.update_one({"_id": name}, removal))

    def _apply(self, name: str, rule: Callable[[Record], T]) -> T:
        apply = super()._apply
        return self._bounded(lambda: apply(name, rule))

    def _read(self, name: str) -> Record:
        found = self._leases.find_one({"_id": name}, _WITH_TIME)
        return _record(found) if found else Record(name=name, now=0)

    def _read_all(self, prefix: str) -> list[Record]:
        named = {"_id": {"$regex": f"^{re.escape(prefix)}"}}
        return self._bounded(lambda: list(map(_record, self._leases.find(named, _WITH_TIME))))

    def _write_if_unchanged(self, record: Record) -> bool:
        named: Document = {"_id": record.name}
        if record.version is None or record.changed_slot is None:
            # Only a document can be read with the server's time, so make one and start again.
            first = {"$setOnInsert": {"fencingNumber": Int64(0)}}
            self._leases.update_one(named, first, upsert=True)
            return False
        slot, seen = record.changed_slot[0], record.version
        held = record.without_free_at(slot)
        held |= {name: DatetimeMS(value) for name, value in held.items() if name.endswith("At")}
        held["fencingNumber"] = number = Int64(held["fencingNumber"])
        unchanged = {f"slots.{slot}": seen.get("slots", {}).get(str(slot))}
        changes: Document = {f"slots.{slot}": held}
        if number > seen.get("fencingNumber", 0):  # This is a new grant.
            unchanged["fencingNumber"], changes["fencingNumber"] = seen.get("fencingNumber"), number
        return self._leases.update_one(named | unchanged, {"$set": changes}).matched_count == 1

    def _bounded(self, call: Callable[[], T]) -> T:
        def timed() -> T:
            with pymongo.timeout(self._timeout):
                return call()

        # An empty context keeps the caller's own deadline and bound session out of the call.
        return contextvars.Context().run(timed)


def _record(found: Document) -> Record:
    stored = _in_milliseconds(found)
    return Record(name=found["_id"], now=stored["now"], stored=stored, version=found)


def _in_milliseconds(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _in_milliseconds(one) for name, one in value.items()}
    if isinstance(value, list):
        return list(map(_in_milliseconds, value))
    return int(value) if isinstance(value, DatetimeMS) else value


def _registration(node: str, candidate_time: float, succeeded: bool | None) -> list[Document]:
    """Drop the expired, append the node if it is new, then update its entry."""
    label = {"$literal": node}
    live = {
        "$filter": {
            "input": {"$ifNull": ["$candidates", []]},
            "cond": {"$gt": ["$$this.expiresAt", "$$NOW"]},
        }
    }
    fresh = {
        "node": label,
        "registeredAt": "$$NOW",
        "idleSince": "$$NOW",
        "successes": 0,
        "failures": 0,
    }
    newcomer = {"$cond": [{"$in": [label, "$candidates.node"]}, [], [fresh]]}
    joined = {"$slice": [{"$concatArrays": ["$candidates", newcomer]}, MAX_CANDIDATES]}
    changes: Document = {"expiresAt": {"$add": ["$$NOW", to_milliseconds(candidate_time)]}}
    if succeeded is not None:
        figure = "successes" if succeeded else "failures"
        changes |= {figure: {"$add": [f"$$this.{figure}", 1]}, "idleSince": "$$NOW"}
    changed = {"$mergeObjects": ["$$this", changes]}
    updated = {
        "$map": {
            "input": "$candidates",
            "in": {"$cond": [{"$eq": ["$$this.node", label]}, changed, "$$this"]},
        }
    }
    return [{"$set": {"candidates": stage}} for stage in (live, joined, updated)]
