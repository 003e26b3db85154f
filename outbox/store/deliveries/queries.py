"""What the poller and recovery read about deliveries. Every query follows an index."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from outbox.model.delivery import IDENTITY_LENGTH
from outbox.model.names import Status
from outbox.store.collections import BY_ID, Collections, Document, among
from outbox.store.deliveries.rows import DeliveryRow

_TO_SETTLE = ("event", "status", "revision", "sole", "line", "headOf", "reason")


class Outstanding(NamedTuple):
    endpoint_id: str
    worker: str | None
    claims: int


class Tally(NamedTuple):
    """How far the deliveries of one event have come."""

    total: int
    finished: int
    failed: int
    error: str | None


class DeliveryQueries:
    def __init__(self, collections: Collections) -> None:
        self._deliveries = collections.deliveries

    def read(self, ids: Collection[str]) -> list[DeliveryRow]:
        return self._rows({"_id": among(ids)}, BY_ID) if ids else []

    def outstanding(self) -> list[Outstanding]:
        groups = self._deliveries.aggregate(
            [
                {"$match": {"claimExpiresAt": {"$gte": datetime.min}}},  # noqa: DTZ901
                {"$group": {"_id": ["$endpoint", "$worker"], "claims": {"$sum": 1}}},
            ],
            hint="claimed",
            batchSize=100_000,
        )
        return [Outstanding(group["_id"][0], group["_id"][1], group["claims"]) for group in groups]

    def open_claims(self) -> int:
        return sum(group.claims for group in self.outstanding())

    def ready(
        self, after: str, through: str | None, skip: Collection[str], limit: int
    ) -> list[DeliveryRow]:
        """Ready deliveries by endpoint, oldest first. Only the index is read."""
        endpoints: Document = {"$gt": after}
        if through is not None:
            endpoints["$lte"] = through
        if skip:
            endpoints["$nin"] = list(skip)
        order = [("readyFor", 1), ("dueAt", 1)]
        return self._rows({"readyFor": endpoints}, "ready", ["readyFor"], limit, order)

    def expired_claims(
        self, now: datetime, limit: int, exclude: Collection[str] = ()
    ) -> list[DeliveryRow]:
        query: Document = {"claimExpiresAt": {"$lte": now}}
        if exclude:
            query["_id"] = {"$nin": list(exclude)}
        return self._rows(query, "claimed", None, limit, [("claimExpiresAt", 1)])

    def unsettled(self, now: datetime, limit: int) -> list[DeliveryRow]:
        return self._rows({"settleAt": {"$lte": now}}, "unsettled", _TO_SETTLE, limit)

    def next_heads(self, lines: Collection[str]) -> list[str]:
        """The first waiting delivery of each of these lines that has no head."""
        heads = self._deliveries.find({"headOf": among(lines)}, {"headOf": 1, "_id": 0})
        headless = set(lines) - {row["headOf"] for row in heads.hint("head")}
        if not headless:
            return []
        stages: list[Document] = [
            {"$match": {"waitingIn": among(headless)}},
            {"$sort": {"waitingIn": 1, "seq": 1, "event": 1}},
            {"$group": {"_id": "$waitingIn", "first": {"$first": "$_id"}}},
        ]
        return [row["first"] for row in self._deliveries.aggregate(stages, hint="waiting")]

    def tallies(self, event_ids: Sequence[Any]) -> dict[str, Tally]:
        """Each event's tally, keyed by the event's identity."""
        failed = {"$eq": ["$status", Status.FAILED]}
        group = {
            "_id": {"$substrBytes": ["$_id", 0, IDENTITY_LENGTH]},
            "total": {"$sum": 1},
            "finished": {"$sum": {"$toInt": {"$in": ["$status", [Status.DONE, Status.FAILED]]}}},
            "failed": {"$sum": {"$toInt": failed}},
            "error": {"$max": {"$cond": [failed, "$lastError", None]}},
        }
        stages: list[Document] = [{"$match": {"event": among(event_ids)}}, {"$group": group}]
        rows = self._deliveries.aggregate(stages, hint="event", batchSize=len(event_ids) + 1)
        return {row.pop("_id"): Tally(**row) for row in rows}

    def _rows(
        self,
        query: Document,
        index: str,
        fields: Sequence[str] | None = None,
        limit: int = 0,
        order: list[tuple[str, int]] | None = None,
    ) -> list[Any]:
        find = self._deliveries.find
        return list(find(query, fields, sort=order, limit=limit, batch_size=limit, hint=index))
