"""Finding and taking over expired claims. Every write requires that the claim is still expired."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from pymongo import UpdateMany, UpdateOne

from outbox.model.delivery import Reason, attempt_id
from outbox.model.names import Status
from outbox.model.reply import Outcome
from outbox.store import transitions
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among, unset
from outbox.store.events import CLAIM_FIELDS

# How many messages for one unstarted claim stay able to start it.
MAX_TOKENS = 16
VANISHED = "the worker vanished, or lost its claim, during this attempt"
_OLDEST_FIRST = [("claimExpiresAt", 1)]


class Stale:
    """Deliveries are passed as they were read, so a write also requires the same run as then."""

    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts

    def deliveries(
        self, now: datetime, limit: int, exclude: Collection[str] = ()
    ) -> list[Document]:
        query: Document = {"claimExpiresAt": {"$lte": now}}
        if exclude:
            query["_id"] = {"$nin": list(exclude)}
        return list(self._deliveries.find(query, sort=_OLDEST_FIRST, limit=limit).hint("claimed"))

    def events(self, now: datetime, limit: int) -> list[Document]:
        """In routing order. Few are CLAIMED at a time, so their expiry is worth no index."""
        fields = {"claimExpiresAt": 1, "claimToken": 1, "outbox.eventId": 1}
        return list(self._events.find(_expired_event(now), fields, limit=limit).hint("queue"))

    def reset_events(self, ids: Sequence[Any], now: datetime) -> int:
        update = {"$set": {"status": Status.PENDING}, "$unset": CLAIM_FIELDS}
        query = {"_id": among(ids)} | _expired_event(now)
        return self._events.update_many(query, update, hint=BY_ID).matched_count if ids else 0

    def reset_deliveries(self, rows: Sequence[Document], now: datetime) -> int:
        return self._take_over(
            rows,
            now,
            unstarted=transitions.to_old_place(now),
            started=transitions.to_old_place(now, VANISHED, "crashes"),
        )

    def fail(self, rows: Sequence[Document], now: datetime, reason: Reason, error: str) -> set[str]:
        self._take_over(
            rows,
            now,
            unstarted=transitions.to_failed(now, reason, error),
            started=transitions.to_failed(now, reason, error, "crashes"),
        )
        ids = among(row["_id"] for row in rows)
        return self._ids({"_id": ids, "status": Status.FAILED, "reason": reason})

    def reserve(self, rows: Sequence[Document], token: str, now: datetime) -> set[str]:
        """Let a message with `token` start these claims, which stay expired. Returns their ids."""
        # Its earlier messages may only be slow, so they stay valid. The oldest never give way:
        # they are nearest their turn, and a full queue refuses the later ones.
        oldest = {"$slice": ["$claimTokens", MAX_TOKENS // 2]}
        rest = {"$slice": ["$claimTokens", MAX_TOKENS // 2, MAX_TOKENS]}
        newest = {"$slice": [{"$concatArrays": [rest, [token]]}, -(MAX_TOKENS // 2)]}
        self._take_over(
            rows,
            now,
            unstarted=[{"$set": {"claimTokens": {"$concatArrays": [oldest, newest]}}}],
            # This fences off the run that vanished. The next is a new attempt.
            started={
                "$set": {"claimTokens": [token], "lastError": VANISHED},
                "$unset": unset("run"),
                "$inc": {"crashes": 1, "attempts": 1},
            },
        )
        return self._ids({"_id": among(row["_id"] for row in rows), "claimTokens": token})

    def mark(self, ids: Sequence[str], token: str, now: datetime, until: datetime) -> set[str]:
        """Refresh the claims whose new message is out. Returns those that now go on with it."""
        reserved = {"_id": among(ids), "claimTokens": token, "run": ABSENT} | _expired(now)
        update = {"$set": {"claimExpiresAt": until}}
        if self._deliveries.update_many(reserved, update, hint=BY_ID).matched_count == len(ids):
            return set(ids)
        refreshed = {"claimTokens": token, "claimExpiresAt": until}
        return self._ids({"_id": among(ids), "$or": [refreshed, {"startedBy": token}]})

    def clear(self, ids: Sequence[str], token: str) -> None:
        """Remove what the vanished run left, unless a new one has written over it."""
        query = {"_id": among(ids), "claimTokens": token, "run": ABSENT, "worker": PRESENT}
        update = {"$unset": unset(*transitions.RUN_FIELDS)}
        self._deliveries.update_many(query, update, hint=BY_ID)

    def _take_over(
        self,
        rows: Sequence[Document],
        now: datetime,
        *,
        unstarted: Document | list[Document],
        started: Document,
    ) -> int:
        by_run: dict[str | None, list[str]] = {}
        for row in rows:
            by_run.setdefault(row.get("run"), []).append(row["_id"])
        if not by_run:
            return 0
        self._note_interrupted([row for row in rows if "run" in row])
        updates = [
            UpdateMany(
                {"_id": among(ids), "run": run} | _expired(now),
                started if run else unstarted,
                hint=BY_ID,
            )
            for run, ids in by_run.items()
        ]
        return self._deliveries.bulk_write(updates, ordered=False).matched_count

    def _note_interrupted(self, rows: Sequence[Document]) -> None:
        """First, so that no crash leaves an attempt unrecorded. Its worker may yet correct it."""
        updates = [
            UpdateOne(
                {"_id": attempt_id(row["_id"], row["attempts"])},
                {
                    "$set": {"interrupted": True},
                    "$setOnInsert": {
                        "startedAt": row.get("startedAt"),
                        "worker": row.get("worker"),
                        "outcome": Outcome.INTERRUPTED,
                        "error": VANISHED,
                    },
                },
                upsert=True,
            )
            for row in rows
        ]
        if updates:
            self._attempts.bulk_write(updates, ordered=False)

    def _ids(self, query: Document) -> set[str]:
        return {row["_id"] for row in self._deliveries.find(query, {"_id": 1}).hint(BY_ID)}


def _expired(now: datetime) -> Document:
    return {"status": Status.CLAIMED, "claimExpiresAt": {"$lte": now}}


def _expired_event(now: datetime) -> Document:
    """Also one that a producer inserted as CLAIMED, with no expiry at all."""
    return {"status": Status.CLAIMED, "claimExpiresAt": {"$not": {"$gt": now}}}
