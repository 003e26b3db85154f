"""Claiming events, and what becomes of a claim: routed, unrouted, rejected or released."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

import bson
import pymongo
from pymongo.change_stream import CollectionChangeStream
from pymongo.errors import (
    DuplicateKeyError,
    ExecutionTimeout,
    NetworkTimeout,
    OperationFailure,
    PyMongoError,
    WriteError,
)
from pymongo.read_concern import ReadConcern

from outbox.logs import describe
from outbox.model.delivery import TOKEN_LENGTH, id_bytes
from outbox.model.event import event_ref
from outbox.model.names import DEFAULT_TENANT, Status
from outbox.store.collections import (
    BY_ID,
    PRESENT,
    Collections,
    Document,
    among,
    is_standalone,
    unset,
    update_and_read,
)

log = logging.getLogger(__name__)

# The spellings that a claim takes directly. `with_odd_status` finds any other.
PENDING = ["PENDING", "pending", "Pending", "", None]
ORDER = [("seq", 1), ("_id", 1)]
CLAIM_FIELDS = unset("claimToken", "claimExpiresAt")
DUPLICATE = "duplicate: an earlier event has the same eventId and tenant, so this one was not sent"

_ONE_CLAIM_TIMEOUT = 0.5
_ALONE_FOR = 2.0
_SET_ASIDE_FOR = 10.0
# For this long afterwards it is claimed alone, so that it cannot stop a batch again.
_SUSPECT_FOR = 120.0
# When a write waits for a transaction, either side may be the first to give up.
_STOPPED = (WriteError, ExecutionTimeout, NetworkTimeout)
_WATCH_WAIT_MS = 1000
_WATCH_BATCH = 100
_MAX_DOCUMENT = 16 * 1024 * 1024 - 8192
_MAX_ID = 1024
_TOKEN = f"^[0-9a-f]{{{TOKEN_LENGTH}}}$"


def _or_default(field: str, default: str) -> Document:
    return {"$cond": [{"$eq": [{"$ifNull": [field, ""]}, ""]}, default, field]}


def _as_text(value: Document) -> Document:
    """Not `$convert`: for a UUID it fails the write in spite of `onError`."""
    plain = {"$in": [{"$type": "$$value"}, ["string", "objectId", "int", "long", "double"]]}
    text = {"$cond": [plain, {"$toString": "$$value"}, "$$REMOVE"]}
    return {"$let": {"vars": {"value": value}, "in": text}}


_KEY = {
    "tenant": {"$ifNull": [_as_text(_or_default("$tenant", DEFAULT_TENANT)), DEFAULT_TENANT]},
    "eventId": _as_text(_or_default("$eventId", "$_id")),
}


# A producer may have a field of its own that is called `outbox`.
_CLAIMED_BEFORE = {
    "$cond": [
        {"$eq": [{"$type": "$outbox.origin"}, "string"]},
        {
            "$and": [
                {"$regexMatch": {"input": "$outbox.origin", "regex": _TOKEN}},
                {"$eq": [{"$type": "$outbox.revision"}, "int"]},
            ]
        },
        False,
    ]
}


def _bookkeeping(token: str, now: datetime, key: Document) -> Document:
    first = {"origin": token, "receivedAt": now, "revision": 1}
    later = {
        "origin": "$outbox.origin",
        "receivedAt": "$outbox.receivedAt",
        "revision": {"$add": ["$outbox.revision", 1]},
    }
    # As an expression it replaces the field. A bare document would be merged into it.
    return {"$cond": [_CLAIMED_BEFORE, key | later, key | first]}


class Claimed(NamedTuple):
    ids: list[Any]  # that were tried, in order
    documents: Iterable[Document]  # of those that are ours. They stream, since bodies can be large
    more: bool  # may be waiting


class Events:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._aside: list[tuple[float, Any]] = []
        self._has_snapshots: bool | None = None

    def claim(
        self,
        token: str,
        now: datetime,
        until: datetime,
        limit: int,
        skip_keys: Collection[Any] = (),
    ) -> Claimed:
        """Try to claim the oldest pending events."""
        ids, more = self._candidates(limit, skip_keys, token, now)
        if not ids:
            return Claimed([], (), more)
        change = {
            "status": Status.CLAIMED,
            "claimToken": token,
            "claimExpiresAt": until,
            "outbox": _bookkeeping(token, now, _KEY),
        } | dict.fromkeys(("lastError", "finishedAt", "retainFrom"), "$$REMOVE")
        suspects = [document_id for _, document_id in self._aside]
        alone = [document_id for document_id in ids if document_id in suspects]
        together = [document_id for document_id in ids if document_id not in suspects]
        held = self._events.find(_held(ids, token), batch_size=len(ids) + 1, hint=BY_ID)
        lone = len(ids) == len(together) == 1  # a quiet system, in which each round trip is latency
        # findAndModify does not tell a document's fault from the server's. The next write does.
        stopped = (*_STOPPED, OperationFailure) if lone else _STOPPED
        try:
            if lone:
                found = update_and_read(self._events, _pending(ids), [{"$set": change}])
                return Claimed(ids, found, more)
            self._events.update_many(_pending(together), [{"$set": change}], hint=BY_ID)
        except stopped:
            # One document stopped the write half way: a duplicate, or one that cannot be written.
            alone = ids
        except PyMongoError:
            # It may have got some way. Unread, those claims would have to wait for recovery.
            if not self._events.find_one(_held(ids, token), {"_id": 1}, hint=BY_ID):
                raise
            return Claimed(ids, held, True)
        give_up = time.monotonic() + _ALONE_FOR
        for document_id in alone:
            with self._or_set_aside(document_id):
                self._claim_one(document_id, change, token, now)
            if time.monotonic() > give_up:
                return Claimed(ids, held, True)
        return Claimed(ids, held, more)

    def _candidates(
        self, limit: int, skip_keys: Collection[Any], token: str, now: datetime
    ) -> tuple[list[Any], bool]:
        query: Document = {"status": among(PENDING)}
        self._aside = [entry for entry in self._aside if entry[0] > time.monotonic() - _SUSPECT_FOR]
        if aside := self._set_aside():
            query["_id"] = {"$nin": aside}
        if skip_keys:
            query["orderingKey"] = {"$nin": list(skip_keys)}
        fields = {"eventId": 1, "tenant": 1, "size": {"$bsonSize": "$$ROOT"}}
        found = self._events.find(query, fields, sort=ORDER, limit=limit, batch_size=limit).hint(
            "queue"
        )
        ids: list[Any] = []
        keys = set()
        for document in found:
            key = event_ref(document)
            # A bulk write has no order. Of two equal events the later waits, and then loses.
            if key is not None and key in keys:
                return ids, True
            if not _can_address(document["_id"]):
                continue
            if error := _too_large(document, has_key=key is not None):
                with self._or_set_aside(document["_id"]):
                    self._fail_too_large(document["_id"], error, token, now)
                return ids, True
            keys.add(key)
            ids.append(document["_id"])
        return ids, len(ids) == limit

    def _fail_too_large(self, document_id: Any, error: str, token: str, now: datetime) -> None:
        try:
            self._fail_unclaimed(_pending([document_id]), error, token, now)
        except WriteError:  # there is no room even for the reason
            log.warning("the event with _id %.100r is FAILED: %s", document_id, error)
            self._events.update_one(_pending([document_id]), {"$set": {"status": Status.FAILED}})

    def is_stuck(self, document_id: Any) -> bool:
        """Whether the next claim will pass over this event though it is pending."""
        return document_id in self._set_aside() or not _can_address(document_id)

    def _set_aside(self) -> list[Any]:
        return [document_id for until, document_id in self._aside if until > time.monotonic()]

    def _claim_one(self, document_id: Any, change: Document, token: str, now: datetime) -> None:
        try:
            self._events.update_one(_pending([document_id]), [{"$set": change}], hint=BY_ID)
        except DuplicateKeyError:
            self._fail_unclaimed(_pending([document_id]), DUPLICATE, token, now)

    @contextmanager
    def _or_set_aside(self, document_id: Any) -> Iterator[None]:
        try:
            with pymongo.timeout(_ONE_CLAIM_TIMEOUT):
                yield
        except _STOPPED as error:
            # This raises if the server is at fault, and not the document.
            self._events.find_one({"_id": among([document_id])}, {"_id": 1})
            self._aside.append((time.monotonic() + _SET_ASIDE_FOR, document_id))
            log.warning(
                "the event with _id %.100r is held by an open transaction or cannot be written, "
                "and waits while the others go on: %s",
                document_id,
                describe(error),
            )

    def _fail_unclaimed(self, query: Document, error: str, token: str, now: datetime) -> None:
        change = _finished(Status.FAILED, now) | {
            "lastError": {"$literal": error},
            "outbox": _bookkeeping(token, now, {"tenant": _KEY["tenant"]}),
        }
        self._events.update_one(query, [{"$set": change}], hint=BY_ID)

    def unrouted_in_order(self, keys: Collection[Any], limit: int) -> list[Document]:
        """The first events with these ordering keys that nobody has routed, claimed or not."""
        query = {"status": among([*PENDING, Status.CLAIMED]), "orderingKey": among(keys)}
        if self._has_snapshots is None:
            self._has_snapshots = not is_standalone(self._events.database)
        events = self._events
        if self._has_snapshots:
            # Else an event whose status changes during the scan could be missed.
            events = events.with_options(read_concern=ReadConcern("snapshot"))
        fields = {"orderingKey": 1, "claimToken": 1, "status": 1}
        found = events.find(query, fields, sort=ORDER, limit=limit, batch_size=limit)
        return list(found.hint("queue"))

    def correct_key(self, document_id: Any, token: str, tenant: str, event_id: str) -> bool:
        """For the rare id that the server spells differently. False if it is a duplicate."""
        key = {"outbox.tenant": tenant, "outbox.eventId": event_id}
        try:
            self._events.update_one(_held([document_id], token), {"$set": key}, hint=BY_ID)
        except DuplicateKeyError:
            return False
        return True

    def mark_routed(self, ids: Sequence[Any], token: str) -> int:
        return self._end_claim(ids, token, {"status": Status.ROUTED})

    def mark_unrouted(self, ids: Sequence[Any], token: str, now: datetime) -> int:
        return self._end_claim(ids, token, _finished(Status.UNROUTED, now))

    def reject(self, ids: Sequence[Any], token: str, error: str, now: datetime) -> int:
        return self._end_claim(ids, token, _finished(Status.FAILED, now) | {"lastError": error})

    def release(self, ids: Sequence[Any], token: str) -> int:
        return self._end_claim(ids, token, {"status": Status.PENDING})

    def _end_claim(self, ids: Sequence[Any], token: str, change: Document) -> int:
        if not ids:
            return 0
        update = {"$set": change, "$unset": CLAIM_FIELDS}
        return self._events.update_many(_held(ids, token), update, hint=BY_ID).matched_count

    def with_odd_status(self, limit: int) -> list[Document]:
        query = {"status": {"$nin": [*PENDING, *Status]}}
        return list(self._events.find(query, {"status": 1}, limit=limit).hint("queue"))

    def respell_pending(self, document: Document) -> None:
        self._events.update_one(_unchanged(document), {"$set": {"status": Status.PENDING}})

    def reject_status(self, document: Document, error: str, token: str, now: datetime) -> None:
        self._fail_unclaimed(_unchanged(document), error, token, now)

    def load(self, ids: Sequence[Any]) -> Iterator[Document]:
        query = {"_id": among(ids), "outbox.origin": PRESENT}
        return self._events.find(query, batch_size=len(ids) + 1).hint(BY_ID)

    def in_order(self) -> Iterator[Document]:
        """Every event, whatever its status. Only for a database as small as a test's."""
        return self._events.find(sort=ORDER)

    def watch_inserts(self) -> CollectionChangeStream[Document]:
        stages: list[Document] = [{"$match": {"operationType": "insert"}}, {"$project": {"_id": 1}}]
        return self._events.watch(stages, max_await_time_ms=_WATCH_WAIT_MS, batch_size=_WATCH_BATCH)


def _pending(ids: Sequence[Any]) -> Document:
    return {"_id": among(ids), "status": among(PENDING)}


def _held(ids: Sequence[Any], token: str) -> Document:
    return {"_id": among(ids), "status": Status.CLAIMED, "claimToken": token}


def _unchanged(document: Document) -> Document:
    return {"_id": {"$eq": document["_id"]}, "status": {"$nin": [*PENDING, *Status]}}


def _finished(status: Status, now: datetime) -> Document:
    return {"status": status, "finishedAt": now, "retainFrom": now}


def _too_large(candidate: Document, *, has_key: bool) -> str | None:
    """Such an event would fail a write that a whole batch shares."""
    # The claim copies the eventId and the tenant, and malformed ones may have any size.
    if (size := candidate["size"]) > (_MAX_DOCUMENT if has_key else _MAX_DOCUMENT // 2):
        return f"the document has {size:,} bytes, and no room for the outbox's fields: shrink it"
    if len(id_bytes(candidate["_id"])) > _MAX_ID:
        return f"_id is over the limit of {_MAX_ID:,} bytes: shorten it"
    return None


def _can_address(document_id: Any) -> bool:
    """An `_id` with invalid UTF-8 can be read, but no query can name it."""
    if isinstance(document_id, bson.ObjectId):
        return True
    try:
        bson.encode({"": document_id})
    except (bson.errors.BSONError, UnicodeError):
        return False
    return True
