"""What the poller and recovery read about deliveries. Every query follows an index."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from outbox.model.delivery import IDENTITY_LENGTH, NOT_DEAD
from outbox.model.names import EVERY_TENANT, Status, bucket_of
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among, ids_under
from outbox.store.deliveries.rows import DeliveryRow, of_events
from outbox.store.shards import EVERYTHING, Partition, Shards

_ONE_BATCH = 100_000
_PROBE_SEARCH = 1000
_LANE_ORDER = ("bucket", "dueAt", "seq", "event")
_TO_CLAIM: Document = {"$project": dict.fromkeys(("lane", "dueAt", "eventId", "size", "headOf"), 1)}
_TO_COUNT = ("endpoint", "tenant", "size", "line", "worker", "claimTokens", "claimExpiresAt")
_TO_START = (
    *("event", "endpoint", "tenant", "createdAt", "expiresAt", "claimTokens", "run", "startedBy"),
    *("attempts", "failures", "crashes", "ownFaults", "size", "line", "sole", "revision"),
    "bucket",
)
_TO_SETTLE = (
    *("event", "eventId", "tenant", "status", "revision", "sole", "reason"),
    *("lane", "line", "headOf", "waitingIn", "bucket"),
)
# A head that has passed its place on is DONE a moment before its claim ends.
_CLAIMS: Document = {"status": among([Status.CLAIMED, Status.DONE]), "claimExpiresAt": PRESENT}


class Tally(NamedTuple):
    """How far the deliveries of one event have come."""

    total: int
    finished: int
    failed: int
    dead: int  # This many failed, and were neither cancelled nor expired.
    error: str | None
    open_sole: str | None = None  # This delivery is open, marked as sole, and has no revision.


class DeliveryQueries:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._collections = collections
        self._deliveries = collections.deliveries

    def read(self, ids: Collection[str]) -> list[DeliveryRow]:
        return self._named("_id", ids, {}, BY_ID)

    def claims(self, partition: Partition = EVERYTHING) -> list[DeliveryRow]:
        """The open claims at one moment, so that a line is not missed as it passes its place on."""
        deliveries = self._collections.snapshot_of(self._deliveries)
        query = _CLAIMS | partition.deliveries
        found: Any = deliveries.find(query, _TO_COUNT, batch_size=_ONE_BATCH, hint="open")
        return list(found)

    def open_claims(self) -> int:
        return self._deliveries.count_documents(_CLAIMS, hint="open")

    def claimed_with(self, ids: Collection[str], token: str) -> set[str]:
        rows = self._named("_id", ids, {"claimTokens": token}, BY_ID, ["_id"])
        return {row["_id"] for row in rows}

    def claims_of(self, endpoint_id: str, expired_at: datetime | None = None) -> list[DeliveryRow]:
        expired = {"claimExpiresAt": {"$lte": expired_at}} if expired_at else {}
        return self._named("endpoint", [endpoint_id], {"status": Status.CLAIMED} | expired, "open")

    def count_claims_of(self, endpoint_id: str) -> int:
        query = {"status": Status.CLAIMED, "endpoint": endpoint_id} | self._shards.aim(endpoint_id)
        return self._deliveries.count_documents(query, hint="open")

    def due_lanes(self, until: datetime, of: Collection[str] | Partition) -> dict[str, datetime]:
        """When the first delivery is due, if by `until`, in each lane of some endpoints.

        Each lane costs one index key, as long as each call goes to one shard.
        """
        calls: list[list[Document]]
        if isinstance(of, Partition):
            calls = [[{"lane": {"$gt": ""}} | part] for part in self._shards.partition_reads(of)]
        else:
            calls = [
                [
                    {"lane": ids_under(id_)} | self._shards.aim(id_)
                    for id_ in part["endpoint"]["$in"]
                ]
                for part in self._shards.delivery_reads("endpoint", of)
            ]
        stages: list[Document] = [
            {"$sort": {"lane": 1, "bucket": 1, "dueAt": 1}},
            {"$group": {"_id": "$lane", "due": {"$first": "$dueAt"}}},
            {"$match": {"due": {"$lte": until}}},
        ]
        return {
            row["_id"]: row["due"]
            for queries in calls
            for row in self._each("due", [[{"$match": query}, *stages] for query in queries])
        }

    def first_due(self, counts: Mapping[str, int], until: datetime) -> list[DeliveryRow]:
        """The first deliveries of each lane that are due by `until`, as many as are wanted."""
        rows = []
        for part in self._shards.delivery_reads("lane", counts):
            pipelines: list[list[Document]] = [
                [
                    {"$match": part | {"lane": lane, "dueAt": {"$lte": until}}},
                    {"$sort": dict.fromkeys(_LANE_ORDER, 1)},
                    {"$limit": counts[lane]},
                    _TO_CLAIM,
                ]
                for lane in part["lane"]["$in"]
            ]
            rows += self._each("due", pipelines)
        return rows

    def newest_untried(self, lane: str, now: datetime) -> list[DeliveryRow]:
        """The newest due delivery that has never failed, if a short search finds one."""
        stages: list[Document] = [
            {"$match": {"lane": lane, "dueAt": {"$lte": now}} | self._shards.aim(lane)},
            {"$sort": dict.fromkeys(_LANE_ORDER, -1)},
            {"$limit": _PROBE_SEARCH},
            {"$match": {"failures": ABSENT}},
            {"$limit": 1},
            _TO_CLAIM,
        ]
        return self._each("due", [stages])

    def next_in_lines(self, lines: Collection[str]) -> list[DeliveryRow]:
        """The first waiting delivery of each line that has one."""
        stages: list[Document] = [
            {"$sort": {"waitingIn": 1, "bucket": 1, "seq": 1, "event": 1}},
            {"$group": {"_id": "$waitingIn", "first": {"$first": "$$ROOT"}}},
        ]
        return [
            row["first"]
            for part in self._shards.delivery_reads("waitingIn", lines)
            for row in self._each("waiting", [[{"$match": part}, *stages]])
        ]

    def first_in_line(self, line: str, limit: int) -> list[DeliveryRow]:
        query = {"waitingIn": line} | self._shards.aim(line)
        return self._rows(query, "waiting", None, limit, ["bucket", "seq", "event", "_id"])

    def startable(self, ids: Collection[str], run_id: str) -> list[DeliveryRow]:
        """Those that are claimed, and that no run but `run_id` has started."""
        query = {"status": Status.CLAIMED, "run": among([None, run_id])}
        return self._named("_id", ids, query, BY_ID, _TO_START)

    def expired_claims(
        self, now: datetime, limit: int, exclude: Collection[str], partition: Partition
    ) -> list[DeliveryRow]:
        query = _CLAIMS | {"claimExpiresAt": {"$lte": now}} | partition.deliveries
        if exclude:
            query["_id"] = {"$nin": list(exclude)}
        return self._rows(query, "open", None, limit, ["claimExpiresAt"])

    def unsettled(
        self, now: datetime, limit: int, among_these: Collection[str] | Partition
    ) -> list[DeliveryRow]:
        if not isinstance(among_these, Partition):
            return self._named("_id", among_these, {"settleAt": PRESENT}, BY_ID, _TO_SETTLE)
        query = {"settleAt": {"$lte": now}} | among_these.deliveries
        return self._rows(query, "unsettled", _TO_SETTLE, limit, ["settleAt"])

    def next_heads(self, lines: Collection[str]) -> list[DeliveryRow]:
        """The first waiting delivery of each of these lines that has no head."""
        heads = self._named("headOf", lines, {}, "head", {"headOf": 1, "_id": 0})
        return self.next_in_lines(set(lines) - {row["headOf"] for row in heads})

    def overtaken_heads(self, lines: Collection[str]) -> list[str]:
        """The untried heads of these lines before which a waiting delivery belongs."""
        heads = self._named("headOf", lines, {"attempts": 0}, "head", ["line"])
        ids = [row["_id"] for row in heads]
        rivals = [row["_id"] for row in self.next_in_lines([row["line"] for row in heads])]
        stages: list[Document] = [
            {"$sort": {"seq": 1, "event": 1}},
            {"$group": {"_id": "$line", "first": {"$first": "$_id"}}},
        ]
        firsts = {
            row["first"]
            for part in self._shards.delivery_reads("_id", ids + rivals)
            for row in self._each(BY_ID, [[{"$match": part}, *stages]])
        }
        return [id_ for id_ in ids if id_ not in firsts]

    def tallies(self, changed: Collection[DeliveryRow]) -> dict[str, Tally]:
        """The tally of each of these deliveries' events, keyed by the event's identity."""
        query = of_events({row["_id"][:IDENTITY_LENGTH] for row in changed})
        if self._shards.is_cluster:
            own = {one for row in changed for one in (row["bucket"], bucket_of(row["tenant"]))}
            # A delivery that release 0.2 finished has no bucket until the migration reaches it.
            query["bucket"] = among([*own, bucket_of(EVERY_TENANT), None])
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
        rows = self._each(BY_ID, [[{"$match": query}, {"$group": group}]])
        return {row.pop("_id"): Tally(**row) for row in rows}

    def _each(self, index: str, pipelines: list[list[Document]]) -> list[Any]:
        """Run several pipelines in one round trip."""
        first, *others = pipelines
        name = self._deliveries.name
        unions = [{"$unionWith": {"coll": name, "pipeline": stages}} for stages in others]
        return list(self._deliveries.aggregate([*first, *unions], hint=index, batchSize=_ONE_BATCH))

    def _named(
        self, field: str, names: Collection[str], query: Document, index: str, fields: Any = None
    ) -> list[Any]:
        parts = self._shards.delivery_reads(field, names)
        return [row for part in parts for row in self._rows(part | query, index, fields)]

    def _rows(
        self, query: Document, index: str, fields: Any, limit: int = 0, order: Any = None
    ) -> list[Any]:
        found = self._deliveries.find(query, fields, sort=order, limit=limit, hint=index)
        return list(found.batch_size(limit or _ONE_BATCH))
