"""Removing finished events with their deliveries and attempts."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from outbox.model.delivery import attempt_id, id_bytes, identity, time_prefix
from outbox.model.names import Status
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among

_CHUNK = 2000
_MAX_ID_BYTES = 4 * 1024 * 1024
_CLOSED = {"status": among([Status.DONE, Status.FAILED]), "settleAt": ABSENT, "headOf": ABSENT}


class Retention:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts
        self._checked_through = ""

    def remove_events(self, cutoff: datetime, now: datetime, limit: int) -> int:
        """Deal with up to `limit` events that finished before `cutoff`, and say with how many.

        Deliveries go first, each only while it is closed, and the event only once none is left.
        So a replay either finds nothing, or reopens a delivery and thereby keeps its event.
        """
        old = {"retainFrom": {"$lte": cutoff}}
        found = self._events.find(old, {"_id": 1}, limit=limit).hint("retention")
        ids = [row["_id"] for row in found]
        while len(ids) > 1 and sum(len(id_bytes(id_)) for id_ in ids) > _MAX_ID_BYTES:
            del ids[len(ids) // 2 :]  # events that failed for their huge `_id` must fit a query
        if not ids:
            return 0
        self.remove_deliveries(self._without(ids, {"$nor": [_CLOSED]}))
        finished = among([Status.DONE, Status.FAILED, Status.UNROUTED])
        bare = {"_id": among(self._without(ids, {})), "status": finished}
        if self._events.delete_many(bare | old, hint=BY_ID).deleted_count < len(ids):
            # Those that must stay go to the back, so that they cannot hold up the rest.
            kept = {"_id": among(ids)} | old
            self._events.update_many(kept, {"$set": {"retainFrom": now}}, hint=BY_ID)
        return len(ids)

    def remove_deliveries(self, event_ids: Sequence[Any]) -> None:
        while self._remove({"event": among(event_ids)}, "event", _CHUNK) == _CHUNK:
            pass

    def remove_orphans(self, cutoff: datetime, limit: int) -> int:
        return self._remove({"orphanedAt": {"$lte": cutoff}}, "orphaned", limit)

    def remove_without_event(self, cutoff: datetime, limit: int) -> int:
        """Check the next old deliveries, and remove those whose event a user has deleted.

        Nothing marks such a delivery. But its id starts with a time, so the old ones can be walked.
        """
        old = {"_id": {"$gt": self._checked_through, "$lt": time_prefix(cutoff)}}
        rows = list(self._deliveries.find(old, {"event": 1}, limit=limit, hint=BY_ID))
        self._checked_through = rows[-1]["_id"] if len(rows) == limit else ""
        if not rows:
            return 0
        stored = {"_id": among(row.get("event") for row in rows), "outbox.origin": PRESENT}
        found = self._events.find(stored, {"outbox.origin": 1}, hint=BY_ID)
        kept = {identity(event["outbox"]["origin"], event["_id"]) for event in found}
        ids = [row["_id"] for row in rows if row["_id"].partition("-")[0] not in kept]
        query = {"_id": among(ids), "finishedAt": {"$lte": cutoff}}
        return self._remove(query, BY_ID, limit) if ids else 0

    def _without(self, event_ids: list[Any], query: Document) -> list[Any]:
        """Those events that have no delivery matching `query`."""
        having = self._deliveries.distinct("event", {"event": among(event_ids)} | query)
        # Equality finds 1 for 1.0, and the bytes find NaN, which equals nothing.
        encoded = set(map(id_bytes, having))
        return [id_ for id_ in event_ids if id_bytes(id_) not in encoded and id_ not in having]

    def _remove(self, query: Document, index: str, limit: int) -> int:
        found = self._deliveries.find(query | _CLOSED, {"attempts": 1}, limit=limit)
        rows = list(found.hint(index))
        attempts = [attempt_id(row["_id"], n + 1) for row in rows for n in range(row["attempts"])]
        for start in range(0, len(attempts), _CHUNK):
            self._attempts.delete_many({"_id": among(attempts[start : start + _CHUNK])})
        if rows:
            closed = {"_id": among(row["_id"] for row in rows)} | _CLOSED
            self._deliveries.delete_many(closed, hint=BY_ID)
        return len(rows)
