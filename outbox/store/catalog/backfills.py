"""A backfill's progress, which is kept on its endpoint, and the events that it walks.

`backfill.running` is there until the backfill ends. Every write gives it a new ObjectId, which
both fences the next write and puts the backfill at the back of the queue for turns.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from bson import ObjectId

from outbox.model.delivery import IDENTITY_LENGTH
from outbox.model.endpoint import Endpoint
from outbox.model.event import ordering_key_of
from outbox.model.fields import key_spellings
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among
from outbox.store.deliveries.rows import DeliveryRow, of_endpoints, of_events
from outbox.store.deliveries.states import CANCELLED_BY_STAFF

_RECEIVED = "outbox.receivedAt"
_PLACE = [{"$ifNull": ["$seq", None]}, "$_id"]


class Backfills:
    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints
        self._events = collections.events
        self._deliveries = collections.deliveries

    def save_if_unchanged(self, endpoint: Endpoint, state: Document) -> bool:
        """Store the state, unless somebody has written one since `endpoint` was read."""
        state = {name: value for name, value in state.items() if value is not None}
        state.pop("running", None)
        state |= {} if "finishedAt" in state else {"running": ObjectId()}
        query = {"_id": endpoint.id, "backfill.running": (endpoint.backfill or {}).get("running")}
        return self._endpoints.update_one(query, {"$set": {"backfill": state}}).matched_count == 1

    def running(self, limit: int) -> list[Endpoint]:
        """The endpoints whose backfills have waited longest for a turn."""
        found = self._endpoints.find({"backfill.running": PRESENT}, limit=limit)
        return [Endpoint.from_document(document) for document in found.sort("backfill.running")]

    def has_backlog(self, endpoint_id: str, size: int, now: datetime) -> bool:
        """Whether this many deliveries are due. Those that are due later are in nobody's way."""
        due = {"lane": of_endpoints([endpoint_id]), "dueAt": {"$lte": now}}
        return self._deliveries.count_documents(due, limit=size, hint="due") == size

    def not_yet_stored(self, rows: Sequence[DeliveryRow]) -> list[DeliveryRow]:
        stored = set(self._deliveries.distinct("_id", {"_id": among(row["_id"] for row in rows)}))
        return [row for row in rows if row["_id"] not in stored]

    def not_cancelled_by_staff(self, rows: Sequence[DeliveryRow]) -> list[DeliveryRow]:
        """Leave out the new deliveries of each event that has such a delivery to any endpoint."""
        query = of_events(row["_id"][:IDENTITY_LENGTH] for row in rows) | CANCELLED_BY_STAFF
        found = self._deliveries.find(query, ["_id"], hint=BY_ID) if rows else ()
        stopped = {row["_id"][:IDENTITY_LENGTH] for row in found}
        return [row for row in rows if row["_id"][:IDENTITY_LENGTH] not in stopped]

    def window_end(self, tenant: str, start: datetime, until: datetime, size: int) -> datetime:
        """Where a period of about `size` events ends. Those received together stay together."""
        query, index = _received(tenant, start, until)
        found = self._events.find(query, [_RECEIVED], skip=size - 1, limit=1, hint=index)
        for row in found.sort(_RECEIVED):
            last: datetime = row["outbox"]["receivedAt"]
            return min(until, last + timedelta(milliseconds=1))
        return until

    def window(
        self, tenant: str, start: datetime, end: datetime, until: datetime
    ) -> list[Document]:
        """The events received in the period, without their bodies, in the order of routing.

        One that was first claimed out of turn brings along the earlier events of its ordering key,
        which were received between its two claims.
        """
        query, index = _received(tenant, start, end)
        rows = self._in_order([{"$match": query}], index)
        # A key's last such row covers the others, since a key is routed in order.
        last = {
            (row["outbox"]["tenant"], key): row
            for row in rows
            if row["outbox"].get("reclaimedAt", start) >= end and (key := ordering_key_of(row))
        }
        overtaken = [
            {
                "outbox.tenant": owner,
                "orderingKey": among(key_spellings(key)),
                _RECEIVED: {"$gte": end, "$lte": row["outbox"]["reclaimedAt"], "$lt": until},
                "$expr": {"$lt": [_PLACE, {"$literal": [row.get("seq"), row["_id"]]}]},
            }
            for (owner, key), row in last.items()
        ]
        if not overtaken:
            return rows
        union = {"coll": self._events.name, "pipeline": [{"$match": {"$or": overtaken}}]}
        return self._in_order([{"$match": query}, {"$unionWith": union}], index)

    def events(self, ids: Sequence[Any]) -> Iterator[Document]:
        return self._events.find({"_id": among(ids)}, hint=BY_ID)

    def _in_order(self, found_by: list[Document], index: str) -> list[Document]:
        stages: list[Document] = [
            {"$match": {"outbox.origin": {"$type": "string"}}},
            {"$project": dict.fromkeys(("seq", "status", "orderingKey", "outbox"), 1)},
            {"$sort": {"seq": 1, "_id": 1}},
        ]
        return list(self._events.aggregate(found_by + stages, hint=index))


def _received(tenant: str, start: datetime, end: datetime) -> tuple[Document, str]:
    period = {_RECEIVED: {"$gte": start, "$lt": end}}
    if tenant == EVERY_TENANT:
        return period, "received"
    return period | {"outbox.tenant": tenant}, "tenant"
