"""What the poller and recovery read about deliveries. Every query follows an index."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from outbox.model.delivery import IDENTITY_LENGTH, NOT_DEAD
from outbox.model.names import Status
from outbox.store.collections import ABSENT, BY_ID, Collections, Document, among
from outbox.store.deliveries.rows import DeliveryRow

_ONE_BATCH = 100_000
_PROBE_SEARCH = 1000
_TO_CLAIM: Document = {"$project": dict.fromkeys(("readyFor", "eventId", "size", "headOf"), 1)}
_TO_START = (
    *("event", "endpoint", "tenant", "createdAt", "expiresAt", "claimTokens", "run", "startedBy"),
    *("attempts", "failures", "crashes", "ownFaults", "size", "line", "sole", "revision"),
)
_TO_SETTLE = (
    "event",
    "eventId",
    "tenant",
    "status",
    "revision",
    "sole",
    "line",
    "headOf",
    "reason",
)


class Outstanding(NamedTuple):
    """The open claims on one endpoint that one worker, or none yet, has started."""

    endpoint_id: str
    worker: str | None
    claims: int
    slots: int
    recent: int
    earliest_expiry: datetime


class Tally(NamedTuple):
    """How far the deliveries of one event have come."""

    total: int
    finished: int
    failed: int
    dead: int  # This many failed, and were neither cancelled nor expired.
    error: str | None
    open_sole: str | None = None  # This delivery is open, marked as sole, and has no revision.


class DeliveryQueries:
    def __init__(self, collections: Collections) -> None:
        self._deliveries = collections.deliveries

    def read(self, ids: Collection[str]) -> list[DeliveryRow]:
        return self._rows({"_id": among(ids)}, BY_ID) if ids else []

    def outstanding(
        self, since: datetime | None, recent: datetime, slot_bytes: float | None
    ) -> list[Outstanding]:
        """Count the claims that expire after `since`. Only `slot_bytes` makes it read documents."""
        slots = {"$max": [1, {"$ceil": {"$divide": ["$size", slot_bytes]}}]} if slot_bytes else 1
        group = {
            "_id": ["$endpoint", "$worker"],
            "claims": {"$sum": 1},
            "slots": {"$sum": slots},
            "recent": {"$sum": {"$toInt": {"$gt": ["$claimExpiresAt", recent]}}},
            "earliest": {"$min": "$claimExpiresAt"},
        }
        stages: list[Document] = [{"$match": _claimed_since(since)}, {"$group": group}]
        return [
            Outstanding._make(
                (*row["_id"], row["claims"], int(row["slots"]), row["recent"], row["earliest"])
            )
            for row in self._deliveries.aggregate(stages, hint="claimed", batchSize=_ONE_BATCH)
        ]

    def open_claims(self) -> int:
        return self._deliveries.count_documents(_claimed_since(None), hint="claimed")

    def ready_endpoints(self) -> list[str]:
        """The endpoints that have a ready delivery. Each costs one index key."""
        stages: list[Document] = [
            {"$match": {"readyFor": {"$gt": ""}}},
            {"$sort": {"readyFor": 1}},
            {"$group": {"_id": "$readyFor"}},
        ]
        found = self._deliveries.aggregate(stages, hint="ready", batchSize=_ONE_BATCH)
        return sorted(row["_id"] for row in found)

    def ready(self, wanted: Mapping[str, int]) -> list[DeliveryRow]:
        """The oldest ready deliveries of each endpoint, as many as are wanted of it."""
        return self._each(
            "ready",
            [
                [
                    {"$match": {"readyFor": id_}},
                    {"$sort": {"dueAt": 1, "_id": 1}},
                    {"$limit": count},
                    _TO_CLAIM,
                ]
                for id_, count in wanted.items()
            ],
        )

    def newest_untried(self, endpoint_id: str) -> list[DeliveryRow]:
        """The newest ready delivery that has never failed, if a short search finds one."""
        stages: list[Document] = [
            {"$match": {"readyFor": endpoint_id}},
            {"$sort": {"dueAt": -1, "_id": -1}},
            {"$limit": _PROBE_SEARCH},
            {"$match": {"failures": ABSENT}},
            {"$limit": 1},
            _TO_CLAIM,
        ]
        return self._each("ready", [stages])

    def next_in_lines(self, lines: Collection[str]) -> list[DeliveryRow]:
        """The first waiting delivery of each line that has one."""
        stages: list[Document] = [
            {"$match": {"waitingIn": among(lines)}},
            {"$sort": {"waitingIn": 1, "seq": 1, "event": 1}},
            {"$group": {"_id": "$waitingIn", "first": {"$first": "$$ROOT"}}},
        ]
        found = self._deliveries.aggregate(stages, hint="waiting", batchSize=len(lines) + 1)
        return [row["first"] for row in found]

    def first_in_line(self, line: str, limit: int) -> list[DeliveryRow]:
        order = [("seq", 1), ("event", 1), ("_id", 1)]
        return self._rows({"waitingIn": line}, "waiting", None, limit, order)

    def startable(self, ids: Collection[str], run_id: str) -> list[DeliveryRow]:
        """Those that are claimed, and that no run but `run_id` has started."""
        query = {"_id": among(ids), "status": Status.CLAIMED, "run": among([None, run_id])}
        return self._rows(query, BY_ID, _TO_START, len(ids))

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
        return [row["_id"] for row in self.next_in_lines(headless)] if headless else []

    def tallies(self, event_ids: Sequence[Any]) -> dict[str, Tally]:
        """Each event's tally, keyed by the event's identity."""
        failed = {"$eq": ["$status", Status.FAILED]}
        dead = {"$and": [failed, {"$not": {"$in": ["$reason", NOT_DEAD]}}]}
        ended = {"$in": ["$status", [Status.DONE, Status.FAILED]]}
        open_sole = {"$and": ["$sole", {"$not": "$revision"}, {"$not": ended}]}
        group = {
            "_id": {"$substrBytes": ["$_id", 0, IDENTITY_LENGTH]},
            "total": {"$sum": 1},
            "finished": {"$sum": {"$toInt": ended}},
            "failed": {"$sum": {"$toInt": failed}},
            "dead": {"$sum": {"$toInt": dead}},
            "error": {"$max": {"$cond": [failed, "$lastError", None]}},
            "open_sole": {"$max": {"$cond": [open_sole, "$_id", None]}},
        }
        stages: list[Document] = [{"$match": {"event": among(event_ids)}}, {"$group": group}]
        rows = self._deliveries.aggregate(stages, hint="event", batchSize=len(event_ids) + 1)
        return {row.pop("_id"): Tally(**row) for row in rows}

    def _each(self, index: str, pipelines: list[list[Document]]) -> list[Any]:
        """Run several pipelines in one round trip."""
        first, *others = pipelines
        name = self._deliveries.name
        unions = [{"$unionWith": {"coll": name, "pipeline": stages}} for stages in others]
        return list(self._deliveries.aggregate([*first, *unions], hint=index, batchSize=_ONE_BATCH))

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


def _claimed_since(time: datetime | None) -> Document:
    return {"claimExpiresAt": {"$gte": time or datetime.min}}  # noqa: DTZ901
