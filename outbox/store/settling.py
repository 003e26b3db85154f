"""Reads and writes by which an event's status, and a line of ordered deliveries, follow a change.

The write that changes a delivery also sets its `settleAt`, so no crash can lose the follow-up.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pymongo import UpdateMany, UpdateOne
from pymongo.errors import BulkWriteError

from outbox.model.delivery import IDENTITY_LENGTH, identity
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.store.collections import (
    BY_ID,
    PRESENT,
    Collections,
    Document,
    among,
    duplicates_in,
    unset,
)

_FIELDS = dict.fromkeys(("event", "status", "revision", "sole", "line", "headOf", "reason"), 1)
_FINISHED = [Status.DONE, Status.FAILED]
_PAST_ROUTING = [*_FINISHED, Status.ROUTED, Status.UNROUTED]


class EventState(NamedTuple):
    document_id: Any
    status: Any
    revision: int


class Tally(NamedTuple):
    """Of one event's deliveries."""

    total: int
    finished: int
    failed: int
    error: str | None


class Notice(NamedTuple):
    """One of the outbox's own events."""

    tenant: str
    event_id: str
    routing_key: str
    payload: str


class Settling:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries

    def unsettled(self, now: datetime, limit: int) -> list[Document]:
        query = {"settleAt": {"$lte": now}}
        found = self._deliveries.find(query, _FIELDS, limit=limit, batch_size=limit)
        return list(found.hint("unsettled"))

    def read(self, ids: Collection[str]) -> list[Document]:
        return list(self._deliveries.find({"_id": among(ids)}).hint(BY_ID)) if ids else []

    def finish_untouched_events(self, ids: Sequence[Any], origins: set[str], now: datetime) -> bool:
        """DONE for events that were claimed once and never changed since. False if any was."""
        query = {
            "_id": among(ids),
            "status": Status.ROUTED,
            "outbox.revision": 1,
            "outbox.origin": among(origins),
        }
        update = _to_status(Status.DONE, None, now)
        return self._events.update_many(query, update, hint=BY_ID).matched_count == len(ids)

    def event_states(self, ids: Sequence[Any]) -> dict[str, EventState]:
        """By identity."""
        query = {"_id": among(ids), "outbox.origin": PRESENT}
        found = self._events.find(query, {"status": 1, "outbox": 1}, batch_size=len(ids) + 1)
        return {
            identity(row["outbox"]["origin"], row["_id"]): EventState(
                row["_id"], row.get("status"), row["outbox"]["revision"]
            )
            for row in found.hint(BY_ID)
        }

    def tallies(self, ids: Sequence[Any]) -> dict[str, Tally]:
        """By identity."""
        failed = {"$eq": ["$status", Status.FAILED]}
        group = {
            "_id": {"$substrBytes": ["$_id", 0, IDENTITY_LENGTH]},
            "total": {"$sum": 1},
            "finished": {"$sum": {"$toInt": {"$in": ["$status", _FINISHED]}}},
            "failed": {"$sum": {"$toInt": failed}},
            "error": {"$max": {"$cond": [failed, "$lastError", None]}},
        }
        stages: list[Document] = [{"$match": {"event": among(ids)}}, {"$group": group}]
        rows = self._deliveries.aggregate(stages, hint="event", batchSize=len(ids) + 1)
        return {row.pop("_id"): Tally(**row) for row in rows}

    def set_event_statuses(
        self, groups: Mapping[tuple[int, Status, str | None], Sequence[Any]], now: datetime
    ) -> bool:
        """Write (revision as read, status, error) to events. False if any changed meanwhile."""
        updates = [
            UpdateMany(
                {"_id": among(ids), "outbox.revision": revision, "status": among(_PAST_ROUTING)},
                _to_status(status, error, now),
                hint=BY_ID,
            )
            for (revision, status, error), ids in groups.items()
        ]
        expected = sum(map(len, groups.values()))
        return not updates or self._events.bulk_write(updates, False).matched_count == expected

    def publish_notices(self, notices: Iterable[Notice], now: datetime) -> None:
        updates = [
            UpdateOne(
                {"eventId": notice.event_id, "tenant": notice.tenant},
                {
                    "$setOnInsert": {
                        "exchange": SYSTEM_EXCHANGE,
                        "routingKey": notice.routing_key,
                        "payload": notice.payload,
                        "status": Status.PENDING,
                        "createdAt": now,
                    }
                },
                upsert=True,
                hint="event_id",
            )
            for notice in notices
        ]
        _write_ignoring_duplicates(self._events, updates)

    def release_heads(self, deliveries: Sequence[Document]) -> None:
        self._update_unchanged(deliveries, {"$unset": unset("headOf")})

    def promote(self, lines: Collection[str], now: datetime) -> int:
        """Make the first waiting delivery the head of each line that has none."""
        heads = self._deliveries.find({"headOf": among(lines)}, {"headOf": 1, "_id": 0})
        headless = set(lines) - {row["headOf"] for row in heads.hint("head")}
        if not headless:
            return 0
        firsts = self._deliveries.aggregate(
            [
                {"$match": {"waitingIn": among(headless)}},
                {"$sort": {"waitingIn": 1, "seq": 1, "event": 1}},
                {"$group": {"_id": "$waitingIn", "first": {"$first": "$_id"}}},
            ],
            hint="waiting",
        )
        ids = [row["first"] for row in firsts]
        due = {"$lte": ["$dueAt", now]}
        become_head = {
            "headOf": "$line",
            "waitingIn": "$$REMOVE",
            "readyFor": {"$cond": [due, "$endpoint", "$$REMOVE"]},
            "wakeAt": {"$cond": [due, "$$REMOVE", "$dueAt"]},
        }

        def promotion(some: list[str]) -> UpdateMany:
            query = {"_id": among(some), "waitingIn": PRESENT}
            return UpdateMany(query, [{"$set": become_head}], hint=BY_ID)

        # The unique index refuses a second head, which only a rival settler can have made.
        if ids and not _write_ignoring_duplicates(self._deliveries, [promotion(ids)]):
            _write_ignoring_duplicates(self._deliveries, [promotion([id_]) for id_ in ids])
        return len(ids)

    def mark_settled(self, deliveries: Sequence[Document]) -> None:
        self._update_unchanged(deliveries, {"$unset": unset("settleAt")})

    def mark_orphaned(self, deliveries: Sequence[Document], now: datetime) -> None:
        self._update_unchanged(deliveries, {"$set": {"orphanedAt": now}})

    def settle_later(self, deliveries: Sequence[Document], time: datetime) -> None:
        self._update_unchanged(deliveries, {"$set": {"settleAt": time}})

    def _update_unchanged(self, deliveries: Sequence[Document], update: Document) -> None:
        """A delivery that changed since it was read has a new `settleAt` to deal with it."""
        by_revision: dict[int | None, list[str]] = {}
        for delivery in deliveries:
            by_revision.setdefault(delivery.get("revision"), []).append(delivery["_id"])
        updates = [
            UpdateMany({"_id": among(ids), "revision": revision}, update, hint=BY_ID)
            for revision, ids in by_revision.items()
        ]
        if updates:
            self._deliveries.bulk_write(updates, ordered=False)


def _to_status(status: Status, error: str | None, now: datetime) -> Document:
    ended = None if status is Status.ROUTED else now
    fields = {"status": status, "lastError": error, "finishedAt": ended, "retainFrom": ended}
    update = {
        "$set": {name: value for name, value in fields.items() if value is not None},
        "$unset": unset(*(name for name, value in fields.items() if value is None)),
        "$inc": {"outbox.revision": 1},
    }
    return {operator: argument for operator, argument in update.items() if argument}


def _write_ignoring_duplicates(collection: Any, updates: Sequence[UpdateOne | UpdateMany]) -> bool:
    """False if a write met a duplicate key."""
    try:
        if updates:
            collection.bulk_write(updates, ordered=False)
    except BulkWriteError as error:
        return not duplicates_in(error)
    return True
