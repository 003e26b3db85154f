"""Finding deliveries and attempts. Their ids start with the time, so id order is time order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import cast

from outbox.model.delivery import time_prefix
from outbox.model.names import EVERY_TENANT, Status
from outbox.store.collections import BY_ID, Collections, Document, among
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.paging import Position, RowPage, TextScan, bad_cursor, walk

STATUSES = (Status.PENDING, Status.CLAIMED, Status.DONE, Status.FAILED)
# MongoDB merges this many ranges of an index in order, and sorts in memory beyond.
_MERGEABLE = 200
_TIME_DIGITS = 12
_ORDER = ("_id",)
_AFTER_ANY_ID = "g"


@dataclass(frozen=True, slots=True)
class DeliveryFilter:
    tenant: str
    status: Status | None = None
    endpoint_id: str | None = None
    event_identity: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    @property
    def id_range(self) -> tuple[str, str]:
        low = time_prefix(self.since) if self.since else ""
        high = time_prefix(self.until) if self.until else _AFTER_ANY_ID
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
        return walk([scan], {}, None, ceiling, limit, floor=[f"{delivery_id}-"])

    def page(
        self, wanted: DeliveryFilter, after: Position | None, limit: int
    ) -> RowPage[DeliveryRow]:
        """The newest come first. For an open status and no endpoint, `page_of_open` is quicker."""
        query = _owned_by(wanted.tenant)
        scans = [self._scan("tenant", dict(query))] if query else []
        if wanted.status:
            query["status"] = wanted.status
        if wanted.endpoint_id:
            query["endpoint"] = wanted.endpoint_id
            equal = {"endpoint": wanted.endpoint_id, "status": wanted.status or among(STATUSES)}
            scans.insert(0, self._scan("endpoint", equal))
        elif wanted.status is Status.FAILED:
            scans.insert(0, self._scan("failed", {"status": Status.FAILED}))
        return self._walk(scans or [self._scan(BY_ID, {})], query, wanted, after, limit)

    def page_of_open(
        self, wanted: DeliveryFilter, ids: Sequence[str] | None, after: Position | None, limit: int
    ) -> RowPage[DeliveryRow]:
        """Merge the endpoints' own ranges, since an index on status would slow every delivery."""
        endpoints = {"$gt": ""} if ids is None else among(ids)
        busy = self._deliveries.distinct(
            "endpoint", {"endpoint": endpoints, "status": wanted.status}, hint="endpoint"
        )
        pages = []
        for start in range(0, len(busy), _MERGEABLE):
            equal = {"endpoint": among(busy[start : start + _MERGEABLE]), "status": wanted.status}
            scans = [self._scan("endpoint", equal)]
            if owner := _owned_by(wanted.tenant):
                scans.append(self._scan("tenant", owner))
            pages.append(self._walk(scans, equal | owner, wanted, after, limit))
        edge = max((page.next[0] for page in pages if page.next), default="")
        rows = [row for page in pages for row in page.rows if row["_id"] >= edge]
        rows.sort(key=lambda row: row["_id"], reverse=True)
        if len(rows) > limit:
            edge = rows[limit - 1]["_id"]
        return RowPage(rows[:limit], [edge] if edge else None)

    def batches(self, wanted: DeliveryFilter, size: int) -> Iterator[list[str]]:
        """Yield the ids of the deliveries with one endpoint and one status, oldest first.

        Ids of one millisecond are in no order, so a batch never ends among them.
        """
        low, high = wanted.id_range
        while rows := self._between(wanted, low, high, size):
            last = rows[-1]["_id"]
            low = last[:_TIME_DIGITS] + _AFTER_ANY_ID
            rows += self._between(wanted, last, min(low, high), 0)
            # The tenant is checked here, so that others' deliveries cannot make a query long.
            if ids := [r["_id"] for r in rows if wanted.tenant in (EVERY_TENANT, r["tenant"])]:
                yield ids

    def _between(self, wanted: DeliveryFilter, low: str, high: str, limit: int) -> list[Document]:
        ids = {"$gt": low, "$lt": high}
        query = {"endpoint": wanted.endpoint_id, "status": wanted.status, "_id": ids}
        found = self._deliveries.find(query, {"tenant": 1}, sort=[("_id", 1)], limit=limit)
        return list(found.hint("endpoint").batch_size(limit))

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
        return walk(
            scans, query, None, _below(after, high), limit, floor=[low], round_cursor=_round_cursor
        )


def _below(after: Position | None, ceiling: str) -> Position:
    if after is not None and (len(after) != 1 or type(after[0]) is not str):
        raise bad_cursor()
    return [min(after[0], ceiling) if after else ceiling]


def _round_cursor(position: Position) -> Position:
    return [position[0][:_TIME_DIGITS]]


def _owned_by(tenant: str) -> Document:
    return {} if tenant == EVERY_TENANT else {"tenant": tenant}
