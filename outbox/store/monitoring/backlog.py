"""How much work is waiting. Every count follows an index, and stops at a cap."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from bson import ObjectId, Timestamp
from pymongo.collection import Collection as MongoCollection

from outbox.model.endpoint import Kind, State
from outbox.model.fields import tenant_spellings
from outbox.model.names import Status
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among
from outbox.store.deliveries.browse import EndpointChoice
from outbox.store.deliveries.rows import endpoint_of, of_endpoints
from outbox.store.events.queue import scan_queue
from outbox.store.events.states import PENDING, TO_ROUTE, UNBOUND

_ANY_TEXT = {"$gt": ""}
_ANY_TIME = {"$gte": datetime.min}  # noqa: DTZ901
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

    due: Count = Count()  # These wait for a worker, or for room under the endpoint's limits.
    held: Count = Count()  # These are due, but the endpoint is paused, disabled or backing off.
    scheduled: Count = Count()  # These wait for a retry or for notBefore.
    waiting: Count = Count()  # These are behind an earlier event with the same ordering key.
    in_flight: Count = Count()
    failed: Count = Count()
    # The age is in seconds, or None if nothing is due. Held deliveries wait on purpose, and
    # do not count.
    oldest_due_age: float | None = None

    @property
    def total(self) -> Count:
        """All that are neither finished nor in flight."""
        return self.due + self.held + self.scheduled + self.waiting


@dataclass(frozen=True, slots=True, kw_only=True)
class EventCounts:
    pending: Count  # These are not yet routed.
    unrouted: Count  # No binding matched. The outbox's own notices are left out.
    failed: Count


class Backlogs:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._endpoints = collections.endpoints

    def of_all(self, now: datetime, cap: int) -> Backlog:
        return self._of(None, self._count("open", {"status": Status.FAILED}, cap), now, cap)

    def of_tenant(self, tenant: str, now: datetime, cap: int, visible: EndpointChoice) -> Backlog:
        """Count what is open at the tenant's own endpoints, and what failed at `visible` ones."""
        # `distinct` takes no hint before MongoDB 7.1.
        own = self._endpoints.find({"tenant": tenant}, {"_id": 1}, batch_size=_ONE_BATCH)
        ids = [row["_id"] for row in own.hint("tenant")]
        query = {"tenant": tenant, "status": Status.FAILED}
        failed = self._count("failed", query, cap)
        if failed and visible.condition:
            first: list[Document] = [{"$match": query}, {"$limit": cap}]
            stages = [*first, {"$match": visible.condition}, {"$count": "n"}]
            seen = sum(row["n"] for row in self._deliveries.aggregate(stages, hint="failed"))
            failed = Count(seen, failed.accuracy)
        return self._of(self._busy(ids), failed, now, cap)

    def of_endpoints(self, ids: Collection[str], now: datetime, cap: int) -> dict[str, Backlog]:
        busy, troubled = self._busy(ids), self._endpoints_with(ids, Status.FAILED)
        failed = {
            id_: self._count("open", {"status": Status.FAILED, "endpoint": id_}, cap)
            for id_ in troubled
        }
        return {id_: self._of(busy & {id_}, failed.get(id_, Count()), now, cap) for id_ in ids}

    def due_since(self, now: datetime) -> dict[str, datetime]:
        """Since when each endpoint that is not held has had a delivery due."""
        due, _ = self._due_lanes(_ANY_TEXT, now)
        return {endpoint_of(lane): due[lane] for lane in sorted(due, key=due.__getitem__)[::-1]}

    def open_by_endpoint(self, cap: int) -> dict[str, int]:
        stages: list[Document] = [
            {"$match": {"status": _OPEN}},
            {"$limit": cap},
            {"$group": {"_id": "$endpoint", "n": {"$sum": 1}}},
        ]
        rows = self._deliveries.aggregate(stages, hint="open", batchSize=_ONE_BATCH)
        return {row["_id"]: row["n"] for row in rows}

    def tenants_of(self, ids: Collection[str]) -> dict[str, str]:
        found = self._endpoints.find({"_id": among(ids)}, {"tenant": 1}, batch_size=_ONE_BATCH)
        return {row["_id"]: row["tenant"] for row in found.hint(BY_ID)}

    def events(self, tenant: str | None, cap: int) -> EventCounts:
        own = {} if tenant is None else {"tenant": among(tenant_spellings(tenant))}
        unbound = {"$or": [clause | own for clause in UNBOUND["$or"]]}
        return EventCounts(
            pending=_count(self._events, "queue", TO_ROUTE | own, cap),
            unrouted=_count(self._events, "queue", unbound, cap // _KEYS_PER_DOCUMENT),
            failed=_count(self._events, "queue", {"status": Status.FAILED} | own, cap),
        )

    def next_event_age(self, now: datetime) -> float | None:
        """How long ago the oldest event to be routed was written, as far as its document says."""
        scan = scan_queue(self._events, [*PENDING, Status.CLAIMED], ascending=True)
        event = next(scan.find({}, {"seq": 1}, None, None).limit(1), None)
        # One that is being routed again after a replay would seem as old as its first routing.
        if event is None or self._events.find_one(
            {"_id": among([event["_id"]]), "outbox": PRESENT}, ["_id"]
        ):
            return None
        if isinstance(event.get("seq"), Timestamp) and event["seq"].time:
            return _age([datetime.fromtimestamp(event["seq"].time, UTC)], now)
        dated = isinstance(event["_id"], ObjectId)
        return _age([event["_id"].generation_time], now) if dated else None

    def _busy(self, ids: Collection[str]) -> set[str]:
        """MongoDB skips from one endpoint to the next only within one status."""
        return self._endpoints_with(ids, Status.PENDING) | self._endpoints_with(ids, Status.CLAIMED)

    def _endpoints_with(self, ids: Collection[str], status: Status) -> set[str]:
        """Find the endpoints that have a delivery in the status, at one index key each."""
        stages: list[Document] = [
            {"$match": {"endpoint": among(ids), "status": status}},
            {"$group": {"_id": "$endpoint"}},
        ]
        if not ids:
            return set()
        rows = self._deliveries.aggregate(stages, hint="open", batchSize=_ONE_BATCH)
        return {row["_id"] for row in rows}

    def _of(self, ids: set[str] | None, failed: Count, now: datetime, cap: int) -> Backlog:
        """The backlog of these endpoints, or of all."""
        if ids is not None and not ids:
            return Backlog(failed=failed)
        names, endpoints = (_ANY_TEXT,) * 2 if ids is None else (of_endpoints(ids), among(ids))
        due, held = self._due_lanes(names, now)
        return Backlog(
            due=self._count_due(due, now, cap),
            held=self._count_due(held, now, cap),
            scheduled=self._count("due", {"lane": names, "dueAt": {"$gt": now}}, cap),
            waiting=self._count("waiting", {"waitingIn": names}, cap),
            in_flight=self._count("open", {"status": Status.CLAIMED, "endpoint": endpoints}, cap),
            failed=failed,
            oldest_due_age=_age(due.values(), now),
        )

    def _due_lanes(self, names: object, now: datetime) -> tuple[dict[str, datetime], set[str]]:
        """The lanes with a due delivery: since when for those that may send, and the held ones."""
        stages: list[Document] = [
            {"$match": {"lane": names}},
            {"$sort": {"lane": 1, "bucket": 1, "dueAt": 1}},  # A lane lies in one bucket.
            {"$group": {"_id": "$lane", "since": {"$first": "$dueAt"}}},
        ]
        rows = self._deliveries.aggregate(stages, hint="due", batchSize=_ONE_BATCH)
        since = {row["_id"]: row["since"] for row in rows if row["since"] <= now}
        ids = {"_id": among(set(map(endpoint_of, since)))}
        if names is _ANY_TEXT:  # The deployment is not late if a consumer has yet to ask.
            pulled = self._endpoint_ids(ids | {"kind": Kind.PULL})
            since |= {lane: now for lane in since if endpoint_of(lane) in pulled}
        held_ids = self._endpoint_ids(ids | _held(now))
        held = {lane for lane in since if endpoint_of(lane) in held_ids}
        return {lane: time for lane, time in since.items() if lane not in held}, held

    def _endpoint_ids(self, query: Document) -> set[str]:
        found = self._endpoints.find(query, {"_id": 1}, batch_size=_ONE_BATCH, hint=BY_ID)
        return {row["_id"] for row in found}

    def _count_due(self, lanes: Collection[str], now: datetime, cap: int) -> Count:
        query = {"lane": among(lanes), "dueAt": {"$lte": now}}
        return self._count("due", query, cap) if lanes else Count()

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
