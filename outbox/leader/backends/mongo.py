"""Leases in MongoDB: one document for each name, which is never deleted."""

import contextvars
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import pymongo
from bson import CodecOptions, Int64
from pymongo import ReadPreference, ReturnDocument, WriteConcern
from pymongo.database import Database
from pymongo.read_concern import ReadConcern

from outbox.errors import InvalidInput
from outbox.leader.backend import MAX_CANDIDATES, Candidate, Grant, Holder
from outbox.leader.backends.stored import (
    live_holders,
    read_candidates,
    read_holder,
)
from outbox.leader.options import Duration, checked_label, positive_seconds
from outbox.leader.outcomes import T

Document = dict[str, Any]

_SLOTS = {"slots": True, "now": "$$NOW"}
_CANDIDATES = {"candidates": True, "now": "$$NOW"}


class MongoLeases:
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
        self._timeout = positive_seconds("timeout", timeout)
        self._leases = db.get_collection(
            checked_label("collection", collection),
            codec_options=CodecOptions[Document](tz_aware=True, tzinfo=UTC),
            read_preference=ReadPreference.PRIMARY,
            read_concern=ReadConcern("local"),
            write_concern=WriteConcern("majority"),
        )

    def acquire(
        self, name: str, *, slots: int, owner: str, node: str, lease_time: float
    ) -> Grant | None:
        def acquire() -> Grant | None:
            # Reading first keeps a skip free of writes. The write checks the slot again.
            while True:
                found = self._leases.find_one({"_id": name}, _SLOTS)
                if found is None:
                    self._create(name)
                    continue
                holders = {holder.slot: holder for holder in _holders(found)}
                slot = _choose_slot(holders, slots=slots, owner=owner, now=found["now"])
                if slot is None:
                    return None
                previous = holders.get(slot)
                if previous and _is_live_for(previous, owner=owner, now=found["now"]):
                    if holder := self._prolong(previous, lease_time):
                        return Grant(holder=holder)
                elif holder := self._take(name, slot, previous, owner, node, lease_time):
                    return Grant(holder=holder, previous=previous)

        return self._bounded(acquire)

    def renew(self, holder: Holder, *, lease_time: float) -> bool:
        return self._bounded(lambda: self._prolong(holder, lease_time)) is not None

    def release(self, holder: Holder, *, min_hold: float) -> bool:
        at = f"slots.{holder.slot}"
        changes = {
            f"{at}.released": True,
            f"{at}.expiresAt": {"$max": ["$$NOW", _after(f"${at}.acquiredAt", min_hold)]},
        }
        released = self._bounded(
            lambda: self._change(holder.name, holder.slot, _held_by(holder), changes)
        )
        return released is not None

    def snapshot(self, prefix: str = "") -> list[Holder]:
        named = {"_id": {"$regex": f"^{re.escape(prefix)}"}}
        found = self._bounded(lambda: list(self._leases.find(named, _SLOTS)))
        if not found:
            return []
        return live_holders(
            (holder for each in found for holder in _holders(each)), found[0]["now"]
        )

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        found = self._bounded(
            lambda: self._leases.find_one_and_update(
                {"_id": name},
                _registration(node, candidate_time, succeeded),
                _CANDIDATES,
                upsert=True,
                return_document=ReturnDocument.AFTER,
            )
        )
        return _candidates(found)

    def withdraw(self, name: str, *, node: str) -> None:
        removal = {"$pull": {"candidates": {"node": node}}}
        self._bounded(lambda: self._leases.update_one({"_id": name}, removal))

    def candidates(self, name: str) -> list[Candidate]:
        return _candidates(self._bounded(lambda: self._leases.find_one({"_id": name}, _CANDIDATES)))

    def _bounded(self, call: Callable[[], T]) -> T:
        def timed() -> T:
            with pymongo.timeout(self._timeout):
                return call()

        # An empty context keeps the caller's own deadline and bound session out of the call.
        return contextvars.Context().run(timed)

    def _change(self, name: str, slot: int, condition: Document, *steps: Document) -> Holder | None:
        found = self._leases.find_one_and_update(
            {"_id": name} | condition,
            [{"$set": step} for step in steps],
            {f"slots.{slot}": True},
            return_document=ReturnDocument.AFTER,
        )
        return read_holder(name, slot, found["slots"][str(slot)]) if found else None

    def _prolong(self, holder: Holder, lease_time: float) -> Holder | None:
        at = f"slots.{holder.slot}"
        live = {f"{at}.released": False, "$expr": {"$gt": [f"${at}.expiresAt", "$$NOW"]}}
        changes = {
            f"{at}.renewedAt": "$$NOW",
            f"{at}.expiresAt": {"$max": [f"${at}.expiresAt", _after("$$NOW", lease_time)]},
        }
        return self._change(holder.name, holder.slot, _held_by(holder) | live, changes)

    def _create(self, name: str) -> None:
        first = {"$setOnInsert": {"fencingNumber": Int64(0)}}
        self._leases.update_one({"_id": name}, first, upsert=True)

    def _take(
        self, name: str, slot: int, seen: Holder | None, owner: str, node: str, lease_time: float
    ) -> Holder | None:
        at = f"slots.{slot}"
        expired = {"$expr": {"$lte": [f"${at}.expiresAt", "$$NOW"]}}
        condition: Document = _held_by(seen) | expired if seen else {at: {"$exists": False}}
        taken = {
            "owner": {"$literal": owner},
            "node": {"$literal": node},
            "fencingNumber": "$fencingNumber",
            "acquiredAt": "$$NOW",
            "renewedAt": "$$NOW",
            "expiresAt": _after("$$NOW", lease_time),
            "released": False,
        }
        following = {"$add": [{"$ifNull": ["$fencingNumber", 0]}, Int64(1)]}
        return self._change(name, slot, condition, {"fencingNumber": following}, {at: taken})


def _is_live_for(holder: Holder, *, owner: str, now: datetime) -> bool:
    return holder.owner == owner and not holder.released and holder.expires_at > now


def _choose_slot(
    holders: Mapping[int, Holder], *, slots: int, owner: str, now: datetime
) -> int | None:
    """Pick the slot that the owner holds already, else the lowest free one."""
    own = (slot for slot, holder in holders.items() if _is_live_for(holder, owner=owner, now=now))
    free = (slot for slot in range(slots) if slot not in holders or holders[slot].expires_at <= now)
    return next(own, next(free, None))


def _after(start: str, seconds: float) -> Document:
    return {"$add": [start, math.ceil(seconds * 1000)]}


def _held_by(holder: Holder) -> Document:
    return {
        f"slots.{holder.slot}.owner": holder.owner,
        f"slots.{holder.slot}.fencingNumber": holder.fencing_number,
    }


def _holders(found: Document) -> list[Holder]:
    return [read_holder(found["_id"], *item) for item in found.get("slots", {}).items()]


def _candidates(found: Document | None) -> list[Candidate]:
    return read_candidates(found.get("candidates", []), found["now"]) if found else []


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
    changes: Document = {"expiresAt": _after("$$NOW", candidate_time)}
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
