"""Finding deliveries and attempts. Their ids start with the time, so id order is time order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, NotRequired, TypedDict, cast

from outbox.model.delivery import attempt_id, time_prefix
from outbox.model.names import EVERY_TENANT, Status
from outbox.store.collections import BY_ID, Collections, Document, among
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.key_order import in_key_order
from outbox.store.paging import Position, RowPage, TextScan, bad_cursor, walk

STATUSES = (Status.PENDING, Status.CLAIMED, Status.DONE, Status.FAILED)
# MongoDB merges this many ranges of an index in order, and sorts in memory beyond.
_MERGEABLE = 200
TIME_DIGITS = 12
_ORDER = ("_id",)
AFTER_ANY_ID = "g"
_IDS_IN_A_QUERY = 2000
_REPLAY_FIELDS = {"event": 1, "endpoint": 1, "reason": 1, "finishedAt": 1, "cancelledInPortal": 1}


@dataclass(frozen=True, slots=True)
class EndpointChoice:
    """The endpoints whose deliveries a caller sees. By default these are all."""

    only: frozenset[str] | None = None
    hidden: frozenset[str] = frozenset()

    def __contains__(self, endpoint_id: str) -> bool:
        return endpoint_id not in self.hidden and (self.only is None or endpoint_id in self.only)

    @property
    def condition(self) -> Document:
        if self.only is not None:
            return {"endpoint": among(self.only - self.hidden)}
        return {"endpoint": {"$nin": list(self.hidden)}} if self.hidden else {}


class ReplayRow(TypedDict):
    _id: str
    event: Any
    endpoint: str
    reason: NotRequired[str]
    finishedAt: NotRequired[datetime]


@dataclass(frozen=True, slots=True)
class DeliveryFilter:
    tenant: str
    status: Status | None = None
    endpoint_id: str | None = None
    event_identity: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    visible: EndpointChoice = EndpointChoice()
    # `since` and `until` bound when the event was received, and these when the delivery failed.
    failed_since: datetime | None = None
    failed_until: datetime | None = None

    @property
    def failure_period(self) -> Document:
        bounds = {"$gte": self.failed_since, "$lt": self.failed_until}
        given = {operator: time for operator, time in bounds.items() if time}
        return {"finishedAt": given} if given else {}

    def failed_in_period(self, row: Mapping[str, Any]) -> bool:
        time = row.get("finishedAt")
        is_early = self.failed_since and not (time and time >= self.failed_since)
        return not (is_early or (self.failed_until and not (time and time < self.failed_until)))

    @property
    def id_range(self) -> tuple[str, str]:
        low = time_prefix(self.since) if self.since else ""
        high = time_prefix(self.until) if self.until else AFTER_ANY_ID
        if self.event_identity:
            return max(low, f"{self.event_identity}-"), min(high, f"{self.event_identity}.")
        return low, high


class DeliveryBrowser:
    def __init__(self, collections: Collections) -> None:
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts

    def get(self, tenant: str, delivery_id: str) -> DeliveryRow | None:
        query = {"_id": delivery_id} | _owned_by(tenant)
        return cast(DeliveryRow | None, self._deliveries.find_one(query, hint=BY_ID))

    def attempts(self, delivery_id: str, after: Position | None, limit: int) -> RowPage[Document]:
        scan = TextScan(self._attempts, BY_ID, {}, _ORDER)
        ceiling = _below(after, f"{delivery_id}.")
        return walk([scan], {}, None, ceiling, limit, floor=[attempt_id(delivery_id, 1)])

    def attempts_of(self, counts: Mapping[str, int]) -> Iterator[Document]:
        """`counts` has the number of attempts for each delivery's id."""
        ids = (attempt_id(id_, n + 1) for id_, count in counts.items() for n in range(count))
        while some := list(islice(ids, _IDS_IN_A_QUERY)):
            yield from self._attempts.find({"_id": among(some)}, hint=BY_ID)

    def head_of(self, line: str) -> DeliveryRow | None:
        return cast(DeliveryRow | None, self._deliveries.find_one({"headOf": line}))

    def failed(self, wanted: DeliveryFilter, limit: int) -> list[ReplayRow]:
        """The period of failure has no index, so it is left to the caller."""
        low, high = wanted.id_range
        query: Document = {"status": Status.FAILED, "_id": {"$gte": low, "$lt": high}}
        query |= _owned_by(wanted.tenant) | wanted.visible.condition
        if wanted.endpoint_id:
            query["endpoint"] = wanted.endpoint_id
        index = "open" if wanted.endpoint_id or wanted.tenant == EVERY_TENANT else "failed"
        newest = [("endpoint", -1), ("_id", -1)] if index == "open" else [("_id", -1)]
        found = self._deliveries.find(query, _REPLAY_FIELDS, sort=newest, limit=limit, hint=index)
        return cast(list[ReplayRow], list(found.batch_size(limit)))

    def page(
        self, wanted: DeliveryFilter, after: Position | None, limit: int
    ) -> RowPage[DeliveryRow]:
        """The newest come first. See also `page_of_open`."""
        if wanted.visible.only is not None and not wanted.endpoint_id:
            # On the tenant's index, a page that stops early would tell of hidden deliveries.
            return self._merge(wanted.visible.only, wanted, after, limit)
        query = _owned_by(wanted.tenant)
        scans = [self._scan("tenant", dict(query))] if query else []
        query |= wanted.visible.condition
        if wanted.status:
            query["status"] = wanted.status
        if wanted.endpoint_id:
            query["endpoint"] = wanted.endpoint_id
            scans.insert(0, self._scan(*_of_endpoints(wanted.endpoint_id, wanted.status)))
        elif wanted.status is Status.FAILED and scans:
            scans = [self._scan("failed", {"tenant": wanted.tenant, "status": Status.FAILED})]
        return self._walk(scans or [self._scan(BY_ID, {})], query, wanted, after, limit)

    def page_of_open(
        self, wanted: DeliveryFilter, ids: Sequence[str] | None, after: Position | None, limit: int
    ) -> RowPage[DeliveryRow]:
        """A page of any status but DONE, which merges the ranges of the endpoints that have it."""
        endpoints = {"$gt": ""} if ids is None else among(ids)
        # Before MongoDB 7.1, `distinct` takes no hint.
        stages: list[Document] = [
            {"$match": {"endpoint": endpoints, "status": wanted.status}},
            {"$group": {"_id": "$endpoint"}},
        ]
        found = self._deliveries.aggregate(stages, hint="open")
        return self._merge((row["_id"] for row in found), wanted, after, limit)

    def _merge(
        self, ids: Iterable[str], wanted: DeliveryFilter, after: Position | None, limit: int
    ) -> RowPage[DeliveryRow]:
        """Make one page of the deliveries to those of these endpoints that are visible."""
        visible, pages = [id_ for id_ in ids if id_ in wanted.visible], []
        status = {"status": wanted.status} if wanted.status else {}
        for start in range(0, len(visible), _MERGEABLE):
            index, equal = _of_endpoints(among(visible[start : start + _MERGEABLE]), wanted.status)
            scans = [self._scan(index, equal)]
            if owner := _owned_by(wanted.tenant):
                scans.append(self._scan("tenant", owner))
            pages.append(self._walk(scans, equal | status | owner, wanted, after, limit))
        edge = max((page.next[0] for page in pages if page.next), default="")
        rows = [row for page in pages for row in page.rows if row["_id"] >= edge]
        rows.sort(key=lambda row: row["_id"], reverse=True)
        if len(rows) > limit:
            edge = rows[limit - 1]["_id"]
        return RowPage(rows[:limit], [edge] if edge else None)

    def batches(self, wanted: DeliveryFilter, size: int) -> Iterator[list[ReplayRow]]:
        """Yield the deliveries with one endpoint and one status, in the order of publishing."""
        low, high = wanted.id_range
        query: Document = {"endpoint": wanted.endpoint_id, "status": wanted.status}
        query |= {"_id": {"$gt": low, "$lt": high}} | _owned_by(wanted.tenant)
        query |= wanted.failure_period
        index, _ = _of_endpoints(wanted.endpoint_id, wanted.status)
        found = self._deliveries.find(query, _REPLAY_FIELDS | {"seq": 1}, hint=index)
        return cast(Iterator[list[ReplayRow]], in_key_order(found, "event", size))

    def _scan(self, index: str, equal: Document) -> TextScan:
        return TextScan(self._deliveries, index, equal, _ORDER)

    def _walk(
        self,
        scans: list[TextScan],
        query: Document,
        wanted: DeliveryFilter,
        after: Position | None,
        limit: int,
    ) -> RowPage[DeliveryRow]:
        low, high = wanted.id_range
        query = query | wanted.failure_period
        return walk(
            scans, query, None, _below(after, high), limit, floor=[low], round_cursor=_round_cursor
        )


def _of_endpoints(condition: object, status: Status | None) -> tuple[str, Document]:
    """The index that has some endpoints' deliveries with this status, and the range of it."""
    if status in (None, Status.DONE):
        return "endpoint", {"endpoint": condition}
    return "open", {"endpoint": condition, "status": status}


def _below(after: Position | None, ceiling: str) -> Position:
    if after is not None and (len(after) != 1 or type(after[0]) is not str):
        raise bad_cursor()
    return [min(after[0], ceiling) if after else ceiling]


def _round_cursor(position: Position) -> Position:
    return [position[0][:TIME_DIGITS]]


def _owned_by(tenant: str) -> Document:
    return {} if tenant == EVERY_TENANT else {"tenant": tenant}
