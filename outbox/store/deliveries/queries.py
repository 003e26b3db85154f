"""What the poller and recovery read about deliveries. Every query follows an index."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from outbox.model.delivery import IDENTITY_LENGTH, NOT_DEAD
from outbox.model.names import Status
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among
from outbox.store.deliveries.rows import DeliveryRow, of_events

_ONE_BATCH = 100_000
_PROBE_SEARCH = 1000
_TO_CLAIM: Document = {"$project": dict.fromkeys(("lane", "dueAt", "eventId", "size", "headOf"), 1)}
_TO_COUNT = ("endpoint", "tenant", "size", "line", "worker", "claimTokens", "claimExpiresAt")
_TO_START = (
    *("event", "endpoint", "tenant", "createdAt", "expiresAt", "claimTokens", "run", "startedBy"),
    *("attempts", "failures", "crashes", "ownFaults", "size", "line", "sole", "revision"),
)
_TO_SETTLE = (
    *("event", "eventId", "tenant", "status", "revision", "sole", "reason"),
    *("lane", "line", "headOf", "waitingIn"),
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
    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._deliveries = collections.deliveries

    def read(self, ids: Collection[str]) -> list[DeliveryRow]:
        return self._rows({"_id": among(ids)}, BY_ID) if ids else []

    def claims(self) -> list[DeliveryRow]:
        """The open claims at one moment, so that a line is not missed as it passes its place on."""
        deliveries = self._collections.snapshot_of(self._deliveries)
        found: Any = deliveries.find(_CLAIMS, _TO_COUNT, batch_size=_ONE_BATCH, hint="open")
        return list(found)

    def open_claims(self) -> int:
        return self._deliveries.count_documents(_CLAIMS, hint="open")

    def claimed_with(self, ids: Collection[str], token: str) -> set[str]:
        query = {"_id": among(ids), "claimTokens": token}
        return {row["_id"] for row in self._rows(query, BY_ID, ["_id"])} if ids else set()

    def claims_of(self, endpoint_id: str, expired_at: datetime | None = None) -> list[DeliveryRow]:
        expired = {"claimExpiresAt": {"$lte": expired_at}} if expired_at else {}
        return self._rows({"status": Status.CLAIMED, "endpoint": endpoint_id} | expired, "open")

    def count_claims_of(self, endpoint_id: str) -> int:
        query = {"status": Status.CLAIMED, "endpoint": endpoint_id}
        return self._deliveries.count_documents(query, hint="open")

    def due_lanes(self, until: datetime, endpoint_ids: Collection[str] = ()) -> dict[str, datetime]:
        """When each lane's first delivery is due, if that is by `until`. Each costs one key."""
        ranges = [{"$gt": f"{id_}:", "$lt": f"{id_};"} for id_ in endpoint_ids] or [{"$gt": ""}]
        stages: list[Document] = [
            {"$sort": {"lane": 1, "dueAt": 1}},
            {"$group": {"_id": "$lane", "due": {"$first": "$dueAt"}}},
            {"$match": {"due": {"$lte": until}}},
        ]
        found = self._each("due", [[{"$match": {"lane": names}}, *stages] for names in ranges])
        return {row["_id"]: row["due"] for row in found}

    def first_due(self, counts: Mapping[str, int], until: datetime) -> list[DeliveryRow]:
        """The first deliveries of each lane that are due by `until`, as many as are wanted."""
        return self._each(
            "due",
            [
                [
                    {"$match": {"lane": lane, "dueAt": {"$lte": until}}},
                    {"$sort": {"dueAt": 1, "seq": 1, "event": 1}},
                    {"$limit": count},
                    _TO_CLAIM,
                ]
                for lane, count in counts.items()
            ],
        )

    def newest_untried(self, lane: str, now: datetime) -> list[DeliveryRow]:
        """The newest due delivery that has never failed, if a short search finds one."""
        stages: list[Document] = [
            {"$match": {"lane": lane, "dueAt": {"$lte": now}}},
            {"$sort": {"dueAt": -1, "seq": -1, "event": -1}},
            {"$limit": _PROBE_SEARCH},
            {"$match": {"failures": ABSENT}},
            {"$limit": 1},
            _TO_CLAIM,
        ]
        return self._each("due", [stages])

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
        query = _CLAIMS | {"claimExpiresAt": {"$lte": now}}
        if exclude:
            query["_id"] = {"$nin": list(exclude)}
        return self._rows(query, "open", None, limit, [("claimExpiresAt", 1)])

    def unsettled(self, now: datetime, limit: int, ids: Collection[str] = ()) -> list[DeliveryRow]:
        if ids:
            return self._rows({"_id": among(ids), "settleAt": PRESENT}, BY_ID, _TO_SETTLE)
        return self._rows({"settleAt": {"$lte": now}}, "unsettled", _TO_SETTLE, limit)

    def next_heads(self, lines: Collection[str]) -> list[DeliveryRow]:
        """The first waiting delivery of each of these lines that has no head."""
        heads = self._deliveries.find({"headOf": among(lines)}, {"headOf": 1, "_id": 0})
        headless = set(lines) - {row["headOf"] for row in heads.hint("head")}
        return self.next_in_lines(headless) if headless else []

    def overtaken_heads(self, lines: Collection[str]) -> list[str]:
        """The untried heads of these lines before which a waiting delivery belongs."""
        heads = self._rows({"headOf": among(lines), "attempts": 0}, "head", ["line"])
        ids = [row["_id"] for row in heads]
        rivals = self.next_in_lines([row["line"] for row in heads]) if heads else []
        stages: list[Document] = [
            {"$match": {"_id": among([*ids, *(row["_id"] for row in rivals)])}},
            {"$sort": {"seq": 1, "event": 1}},
            {"$group": {"_id": "$line", "first": {"$first": "$_id"}}},
        ]
        firsts = {row["first"] for row in self._deliveries.aggregate(stages)} if heads else ()
        return [id_ for id_ in ids if id_ not in firsts]

    def tallies(self, identities: Collection[str]) -> dict[str, Tally]:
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
        stages: list[Document] = [{"$match": of_events(identities)}, {"$group": group}]
        rows = self._deliveries.aggregate(stages, hint=BY_ID, batchSize=len(identities) + 1)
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
