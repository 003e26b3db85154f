"""What the poller, the workers and recovery read about events."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from pymongo.change_stream import CollectionChangeStream
from pymongo.collection import Collection as MongoCollection
from pymongo.read_concern import ReadConcern

from outbox.model.delivery import identity
from outbox.model.names import Status
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among, is_standalone
from outbox.store.events.states import ODD_STATUS, ORDER, PENDING, claimed, expired

_WATCH_WAIT_MS = 1000
_WATCH_BATCH = 100


class EventState(NamedTuple):
    document_id: Any
    status: Any
    revision: int


class EventQueries:
    """Producers wrote these documents, so any field may be missing or of any type."""

    def __init__(self, collections: Collections) -> None:
        self._events = collections.events

    def pending(
        self, limit: int, skip_ids: Sequence[Any], skip_keys: Collection[Any]
    ) -> Iterator[Document]:
        """The `eventId`, `tenant` and `size` of the oldest pending events."""
        query: Document = {"status": among(PENDING)}
        if skip_ids:
            query["_id"] = {"$nin": skip_ids}
        if skip_keys:
            query["orderingKey"] = {"$nin": list(skip_keys)}
        fields = {"eventId": 1, "tenant": 1, "size": {"$bsonSize": "$$ROOT"}}
        find = self._events.find
        return find(query, fields, sort=ORDER, limit=limit, batch_size=limit, hint="queue")

    def claimed(self, ids: Sequence[Any], token: str) -> Iterator[Document]:
        return self._events.find(claimed(ids, token), batch_size=len(ids) + 1, hint=BY_ID)

    def exists(self, document_id: Any) -> bool:
        return self._events.find_one({"_id": among([document_id])}, {"_id": 1}) is not None

    def unrouted_in_order(self, keys: Collection[Any], limit: int) -> list[Document]:
        """The first events with these ordering keys that nobody has routed, claimed or not."""
        query = {"status": among([*PENDING, Status.CLAIMED]), "orderingKey": among(keys)}
        fields = {"orderingKey": 1, "claimToken": 1, "status": 1}
        found = self._snapshots.find(query, fields, sort=ORDER, limit=limit, batch_size=limit)
        return list(found.hint("queue"))

    def with_odd_status(self, limit: int) -> list[Document]:
        return list(self._events.find(ODD_STATUS, {"status": 1}, limit=limit).hint("queue"))

    def expired_claims(self, now: datetime, limit: int) -> list[Document]:
        """They come in routing order. Few are CLAIMED at once, so their expiry has no index."""
        fields = {"claimExpiresAt": 1, "claimToken": 1, "outbox.eventId": 1}
        return list(self._events.find(expired(now), fields, limit=limit).hint("queue"))

    def load(self, ids: Sequence[Any], fields: Document | None = None) -> Iterator[Document]:
        query = {"_id": among(ids), "outbox.origin": PRESENT}
        return self._events.find(query, fields, batch_size=len(ids) + 1).hint(BY_ID)

    def states(self, ids: Sequence[Any]) -> dict[str, EventState]:
        """Each event's status and revision, keyed by its identity."""
        return {
            identity(row["outbox"]["origin"], row["_id"]): EventState(
                row["_id"], row.get("status"), row["outbox"]["revision"]
            )
            for row in self.load(ids, {"status": 1, "outbox": 1})
        }

    def in_order(self) -> Iterator[Document]:
        """Every event, whatever its status. Use it only on a database as small as a test's."""
        return self._events.find(sort=ORDER)

    def watch_inserts(self) -> CollectionChangeStream[Document]:
        stages: list[Document] = [{"$match": {"operationType": "insert"}}, {"$project": {"_id": 1}}]
        return self._events.watch(stages, max_await_time_ms=_WATCH_WAIT_MS, batch_size=_WATCH_BATCH)

    @cached_property
    def _snapshots(self) -> MongoCollection[Document]:
        """Without a snapshot, a scan could miss an event whose status changes meanwhile."""
        if is_standalone(self._events.database):
            return self._events
        return self._events.with_options(read_concern=ReadConcern("snapshot"))
