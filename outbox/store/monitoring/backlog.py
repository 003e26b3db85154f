"""How much work is waiting. Every count reads an index alone, and stops at a cap."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from bson import ObjectId, Regex, Timestamp
from pymongo.collection import Collection as MongoCollection

from outbox.model.endpoint import State
from outbox.model.fields import tenant_spellings
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.store.collections import BY_ID, Collections, Document, among
from outbox.store.events.states import ORDER, PENDING

# The index `unrouted` holds these events. One that filters stopped went nowhere on purpose.
UNROUTED_WITHOUT_FILTER: Document = {"status": Status.UNROUTED, "filteredBy": None}

_ANY_TEXT = {"$gt": ""}
_ANY_TIME = {"$gte": datetime.min}  # noqa: DTZ901
_UNROUTED_YET = among([*PENDING, Status.CLAIMED])
_OPEN = among([Status.PENDING, Status.CLAIMED])
_ONE_BATCH = 1_000_000
# Reading a document costs several times as much as reading an index key.
_KEYS_PER_DOCUMENT = 5


@dataclass(frozen=True, slots=True)
class Count:
    """As text: `1,234` is exact, `10,000+` stopped at a cap, `~523,118` is a recent sample."""

    value: int = 0
    accuracy: Literal["exact", "at_least", "sampled"] = "exact"

    def __str__(self) -> str:
        return {"exact": "{:,}", "at_least": "{:,}+", "sampled": "~{:,}"}[self.accuracy].format(
            self.value
        )

    def __bool__(self) -> bool:
        return self.value > 0

    def __add__(self, other: "Count") -> "Count":
        for accuracy in ("at_least", "sampled"):
            if accuracy in (self.accuracy, other.accuracy):
                return Count(self.value + other.value, accuracy)
        return Count(self.value + other.value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Backlog:
    """Deliveries by what they wait for."""

    due: Count = Count()  # for a worker, or for room under the endpoint's limits
    held: Count = Count()  # due, but the endpoint is paused, disabled, or backing off
    scheduled: Count = Count()  # for a retry or for notBefore
    waiting: Count = Count()  # behind an earlier event with the same ordering key
    in_flight: Count = Count()
    failed: Count = Count()
    # Seconds, or None if nothing is due. Held deliveries are left out: they wait on purpose.
    oldest_due_age: float | None = None

    @property
    def total(self) -> Count:
        """All that are neither finished nor in flight."""
        return self.due + self.held + self.scheduled + self.waiting


@dataclass(frozen=True, slots=True, kw_only=True)
class EventCounts:
    pending: Count  # not yet routed
    unrouted: Count  # No binding matched. The outbox's own notices are left out.
    failed: Count


class ReadyQueues(NamedTuple):
    """The endpoints that have ready deliveries, by id."""

    due_since: dict[str, datetime]
    held: set[str]


class Backlogs:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._endpoints = collections.endpoints

    def of_all(self, now: datetime, cap: int) -> Backlog:
        due_since, held = self.ready_queues(now)
        overdue = {"wakeAt": {"$lte": now}}
        late = self._deliveries.find_one(overdue, {"wakeAt": 1, "_id": 0}, hint="later")
        times = [*due_since.values(), *([late["wakeAt"]] if late else [])]
        return Backlog(
            due=self._ready(due_since, cap) + self._count("later", overdue, cap),
            held=self._ready(held, cap),
            scheduled=self._count("later", {"wakeAt": {"$gt": now}}, cap),
            waiting=self._count("waiting", {"waitingIn": _ANY_TEXT}, cap),
            in_flight=self._count("claimed", {"claimExpiresAt": _ANY_TIME}, cap),
            failed=self._count("failed", {"status": Status.FAILED}, cap),
            oldest_due_age=_age(times, now),
        )

    def of_tenant(self, tenant: str, now: datetime, cap: int) -> Backlog:
        """Count what is open at the tenant's own endpoints, and all its failed deliveries."""
        # `distinct` takes no hint before MongoDB 7.1.
        own = self._endpoints.find({"tenant": tenant}, {"_id": 1}, batch_size=_ONE_BATCH)
        ids = [row["_id"] for row in own.hint("tenant")]
        busy = self._endpoints_with(ids, Status.PENDING, Status.CLAIMED)
        failed = self._count("tenant_failed", {"tenant": tenant, "status": Status.FAILED}, cap)
        return self._of(busy, self.ready_queues(now, busy), failed, now, cap)

    def of_endpoints(self, ids: Collection[str], now: datetime, cap: int) -> dict[str, Backlog]:
        busy = self._endpoints_with(ids, Status.PENDING, Status.CLAIMED)
        troubled = self._endpoints_with(ids, Status.FAILED)
        due_since, held = self.ready_queues(now, busy)
        backlogs = {}
        for id_ in ids:
            ready = ReadyQueues({id_: due_since[id_]} if id_ in due_since else {}, held & {id_})
            failed = self._in_status(troubled & {id_}, Status.FAILED, cap)
            backlogs[id_] = self._of(busy & {id_}, ready, failed, now, cap)
        return backlogs

    def ready_queues(self, now: datetime, ids: Collection[str] | None = None) -> ReadyQueues:
        since = self._ready_since(ids)
        if not since:
            return ReadyQueues({}, set())
        query = {"_id": among(since)} | _held(now)
        found = self._endpoints.find(query, {"_id": 1}, batch_size=_ONE_BATCH).hint(BY_ID)
        held = {row["_id"] for row in found}
        return ReadyQueues({id_: time for id_, time in since.items() if id_ not in held}, held)

    def longest_waiting(self, limit: int) -> list[str]:
        """Return the ids of the endpoints whose ready deliveries are the oldest."""
        since = self._ready_since(None)
        return sorted(since, key=since.__getitem__)[:limit]

    def _ready_since(self, ids: Collection[str] | None) -> dict[str, datetime]:
        if ids is not None and not ids:
            return {}
        stages: list[Document] = [
            {"$match": {"readyFor": _ANY_TEXT if ids is None else among(ids)}},
            {"$sort": {"readyFor": 1, "dueAt": 1}},
            {"$group": {"_id": "$readyFor", "since": {"$first": "$dueAt"}}},
        ]
        rows = self._deliveries.aggregate(stages, hint="ready", batchSize=_ONE_BATCH)
        return {row["_id"]: row["since"] for row in rows}

    def open_by_endpoint(self, cap: int) -> dict[str, int]:
        stages: list[Document] = [
            {"$match": {"endpoint": _ANY_TEXT, "status": _OPEN}},
            {"$limit": cap},
            {"$group": {"_id": "$endpoint", "n": {"$sum": 1}}},
        ]
        rows = self._deliveries.aggregate(stages, hint="endpoint", batchSize=_ONE_BATCH)
        return {row["_id"]: row["n"] for row in rows}

    def tenants_of(self, ids: Collection[str]) -> dict[str, str]:
        found = self._endpoints.find({"_id": among(ids)}, {"tenant": 1}, batch_size=_ONE_BATCH)
        return {row["_id"]: row["tenant"] for row in found.hint(BY_ID)}

    def events(self, tenant: str | None, cap: int) -> EventCounts:
        def count(status: object) -> Count:
            if tenant is None:
                return _count(self._events, "queue", {"status": status}, cap)
            return self._tenants_share(tenant, status, cap // _KEYS_PER_DOCUMENT)

        unrouted = UNROUTED_WITHOUT_FILTER | {"exchange": {"$ne": SYSTEM_EXCHANGE}}
        if tenant is not None:
            unrouted["outbox.tenant"] = tenant
        return EventCounts(
            pending=count(_UNROUTED_YET),
            unrouted=_count(self._events, "unrouted", unrouted, cap),
            failed=count(Status.FAILED),
        )

    def next_event_age(self, now: datetime) -> float | None:
        """How long ago the next event to be routed was written, as far as its document says."""
        query = {"status": _UNROUTED_YET}
        fields = {"seq": 1, "outbox.origin": 1}
        event = self._events.find_one(query, fields, sort=ORDER, hint="queue")
        # One that is being routed again after a replay would seem as old as its first routing.
        if event is None or "outbox" in event:
            return None
        if isinstance(event.get("seq"), Timestamp) and event["seq"].time:
            return _age([datetime.fromtimestamp(event["seq"].time, UTC)], now)
        dated = isinstance(event["_id"], ObjectId)
        return _age([event["_id"].generation_time], now) if dated else None

    def _tenants_share(self, tenant: str, status: object, cap: int) -> Count:
        """An event that was never claimed is in no index by tenant, so this reads the first few."""
        spellings = tenant_spellings(tenant)
        mine = {"$in": [{"$ifNull": ["$tenant", None]}, spellings]}
        stages: list[Document] = [
            {"$match": {"status": status}},
            {"$limit": cap + 1},
            {"$group": {"_id": None, "seen": {"$sum": 1}, "mine": {"$sum": {"$toInt": mine}}}},
        ]
        for row in self._events.aggregate(stages, hint="queue"):
            return Count(min(row["mine"], cap), "exact" if row["seen"] <= cap else "at_least")
        return Count()

    def _endpoints_with(self, ids: Collection[str], *statuses: Status) -> set[str]:
        """Find the endpoints that have a delivery in any of the statuses, at one index key each."""
        stages: list[Document] = [
            {"$match": {"endpoint": among(ids), "status": among(statuses)}},
            {"$group": {"_id": "$endpoint"}},
        ]
        if not ids:
            return set()
        rows = self._deliveries.aggregate(stages, hint="endpoint", batchSize=_ONE_BATCH)
        return {row["_id"] for row in rows}

    def _of(
        self, busy: set[str], ready: ReadyQueues, failed: Count, now: datetime, cap: int
    ) -> Backlog:
        pending = self._in_status(busy, Status.PENDING, cap)
        due, held = self._ready(ready.due_since, cap), self._ready(ready.held, cap)
        waiting = Count()
        if pending.accuracy != "exact" or pending.value > due.value + held.value:
            lines = [Regex(f"^{id_}:") for id_ in busy]
            waiting = self._count("waiting", {"waitingIn": among(lines)}, cap)
        # No index has the scheduled ones by endpoint: they are what is left.
        placed = due + held + waiting
        left = max(0, pending.value - placed.value) if placed.accuracy == "exact" else 0
        return Backlog(
            due=due,
            held=held,
            scheduled=Count(left, pending.accuracy),
            waiting=waiting,
            in_flight=self._in_status(busy, Status.CLAIMED, cap),
            failed=failed,
            oldest_due_age=_age(ready.due_since.values(), now),
        )

    def _in_status(self, ids: set[str], status: Status, cap: int) -> Count:
        query = {"endpoint": among(ids), "status": status}
        return self._count("endpoint", query, cap) if ids else Count()

    def _ready(self, ids: Collection[str], cap: int) -> Count:
        return self._count("ready", {"readyFor": among(ids)}, cap) if ids else Count()

    def _count(self, index: str, query: Document, cap: int) -> Count:
        return _count(self._deliveries, index, query, cap)


def _count(collection: MongoCollection[Document], index: str, query: Document, cap: int) -> Count:
    found = collection.count_documents(query, limit=cap + 1, hint=index)
    return Count(found) if found <= cap else Count(cap, "at_least")


def _held(now: datetime) -> Document:
    return {
        "$or": [
            {"state": {"$ne": State.ACTIVE}},
            {"holdUntil": {"$gt": now}},
            {"probeAt": _ANY_TIME},
        ]
    }


def _age(times: Collection[datetime], now: datetime) -> float | None:
    return max(0.0, (now - min(times)).total_seconds()) if times else None
