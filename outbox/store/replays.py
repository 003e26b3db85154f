"""What an operator may do to deliveries and events. The caller chooses and authorises the ids."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pymongo import UpdateOne

from outbox.model.delivery import Reason
from outbox.model.names import Status
from outbox.store import transitions
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among, unset
from outbox.store.events import ORDER

CANCELLED = "cancelled by an operator"
_CLEARED = ("finishedAt", "reason", "failures", "crashes", "expiresAt", "sole", "orphanedAt")


class Replays:
    """Each operation returns how many documents it changed."""

    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries

    def replay(self, ids: Sequence[str], status: Status, now: datetime) -> int:
        """Reopen those that are still in the finished `status`, with fresh attempts, no expiry."""
        waits = {"$and": ["$line", {"$not": "$headOf"}]}
        reopen = {
            "status": Status.PENDING,
            "dueAt": now,
            "readyFor": {"$cond": [waits, "$$REMOVE", "$endpoint"]},
            "waitingIn": {"$cond": [waits, "$line", "$$REMOVE"]},
            "settleAt": now,
            "revision": {"$add": ["$revision", 1]},
        } | dict.fromkeys(_CLEARED, "$$REMOVE")
        query: Document = {"status": status, "finishedAt": PRESENT}
        update = [{"$set": reopen}]
        # Ordered ones go strictly in turn: the leader may send each as soon as it is open.
        ordered = self._deliveries.find(
            {"_id": among(ids), "line": PRESENT}, {"_id": 1}, sort=[("seq", 1), ("event", 1)]
        )
        in_turn = [UpdateOne(row | query, update) for row in ordered.hint(BY_ID)]
        reopened = self._deliveries.bulk_write(in_turn).matched_count if in_turn else 0
        return reopened + self._update(ids, query | {"line": ABSENT}, update)

    def hasten(self, ids: Sequence[str], now: datetime) -> int:
        """Make those that wait for a retry due now. One that waits for `notBefore` stays."""
        query = {"status": Status.PENDING, "wakeAt": PRESENT, "attempts": {"$gt": 0}}
        return self._update(ids, query, {"$set": {"dueAt": now, "wakeAt": now}})

    def cancel(self, ids: Sequence[str], now: datetime) -> int:
        """End those that are open and not running, and let a FAILED head release its line."""
        query = {
            "$or": [
                {"status": among([Status.PENDING, Status.CLAIMED]), "run": ABSENT},
                {"status": Status.FAILED, "headOf": PRESENT, "reason": {"$ne": Reason.CANCELLED}},
            ]
        }
        return self._update(ids, query, transitions.to_failed(now, Reason.CANCELLED, CANCELLED))

    def reconsider_blocked_lines(self, endpoint_id: str, at: datetime) -> int:
        """For an endpoint that is deleted by then, or no longer blocks on failure."""
        lines = {"$gt": f"{endpoint_id}:", "$lt": f"{endpoint_id};"}
        query = {"headOf": lines, "status": Status.FAILED}
        update = {"$set": {"settleAt": at}, "$inc": {"revision": 1}}
        return self._deliveries.update_many(query, update, hint="head").matched_count

    def reroute(self, document_ids: Sequence[Any]) -> int:
        """Send UNROUTED events through today's bindings."""
        query: Document = {"_id": among(document_ids), "status": Status.UNROUTED}
        update = {"$set": {"status": Status.PENDING}, "$unset": unset("finishedAt", "retainFrom")}
        # Here too ordered ones go in turn: one that is still UNROUTED does not hold its key.
        ordered = self._events.find(query | {"orderingKey": PRESENT}, {"_id": 1}, sort=ORDER)
        in_turn = [
            UpdateOne(query | {"_id": among([row["_id"]])}, update, hint=BY_ID)
            for row in ordered.hint(BY_ID)
        ]
        reopened = self._events.bulk_write(in_turn).matched_count if in_turn else 0
        others = self._events.update_many(query | {"orderingKey": ABSENT}, update, hint=BY_ID)
        return reopened + others.matched_count

    def _update(
        self, ids: Sequence[str], query: Document, update: Document | list[Document]
    ) -> int:
        query = {"_id": among(ids)} | query
        return self._deliveries.update_many(query, update, hint=BY_ID).matched_count
