"""Paging along an index, with a bound on the work for one page whatever the filters are.

Each filter has an index, but their combinations have none. So a page walks the index that
covers the most ground, and stops early, with a position to go on from, once it has looked at up to
`WINDOWS` documents.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from bson import MaxKey, MinKey
from pymongo.collection import Collection
from pymongo.cursor import Cursor

from outbox.errors import InvalidInput
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import Document

Position = list[Any]
Row = TypeVar("Row")

# Each window is added to the page size. Most pages end in the first.
WINDOWS = (50, 1000, 9000)


class RowPage(NamedTuple, Generic[Row]):
    rows: list[Row]
    next: Position | None


Found = RowPage[Document]


@dataclass(frozen=True, slots=True)
class Scan:
    """The entries of an index whose first fields are `equal`, in the `order` of the others."""

    collection: Collection[Document]
    index: str
    equal: Document
    order: tuple[str, ...]
    ascending: bool = False

    def find(
        self, query: Document, fields: Document | None, low: Position | None, high: Position | None
    ) -> Cursor[Document]:
        """Find from `low` to just before `high`. Unlike $lt, index bounds order every type."""
        low = low or [MinKey()] * len(self.order)
        high = high or [MaxKey()] * len(self.order)
        return (
            self._sorted(query, fields)
            .min([*self.equal.items(), *zip(self.order, low, strict=True)])
            .max([*self.equal.items(), *zip(self.order, high, strict=True)])
        )

    def position(self, row: Document) -> Position:
        return [_value_at(row, path) for path in self.order]

    def _sorted(self, query: Document, fields: Document | None) -> Cursor[Document]:
        sort = [(path, 1 if self.ascending else -1) for path in self.order]
        return self.collection.find(query, fields, sort=sort, hint=self.index)


class TextScan(Scan):
    """A scan in the order of an `_id` that is always text. `equal` may hold $in."""

    def find(
        self, query: Document, fields: Document | None, low: Position | None, high: Position | None
    ) -> Cursor[Document]:
        ids = {"$gte": low[0] if low else ""} | ({"$lt": high[0]} if high else {})
        return self._sorted(query | self.equal | {"_id": ids}, fields)


def walk(
    scans: Sequence[Scan],
    query: Document,
    fields: Document | None,
    after: Position | None,
    limit: int,
    *,
    floor: Position | None = None,
    round_cursor: Callable[[Position], Position | None] | None = None,
) -> RowPage[Any]:
    """One page of what matches `query`, by any of `scans`, which share their order.

    With `round_cursor`, a descending page may stop early. The function rounds a position down, so
    that the cursor tells nothing of a document that did not match, which may be another tenant's.
    """
    if after is not None and (len(after) != len(scans[0].order) or after[0] == MinKey()):
        raise bad_cursor()
    if scans[0].ascending:
        rows = _take(scans[0].find(query, fields, after, None), limit + 1)
        return Found(rows[:limit], scans[0].position(rows[limit]) if len(rows) > limit else None)
    exact = [scan for scan in scans if all(scan.equal.get(k) == v for k, v in query.items())]
    rows = []
    # An index holds other tenants' entries too. If the windows were fixed, a caller could fill
    # them with entries of their own, and learn from the cursor whether there is one more.
    *first, last = WINDOWS
    for window in (*first, last - secrets.randbelow(last // 2 + 1)):
        scan, edge = (exact or scans)[0], None
        if round_cursor and not exact:
            scan, edge = _widest(scans, floor, after, window + limit)
            edge = round_cursor(edge) if edge else None
            if edge and floor and edge[0] <= floor[0]:
                edge = None
        rest = {name: value for name, value in query.items() if scan.equal.get(name) != value}
        rows += _take(scan.find(rest, fields, edge or floor, after), limit + 1 - len(rows))
        if len(rows) > limit:
            return Found(rows[:limit], scan.position(rows[limit - 1]))
        if (after := edge) is None:
            break
    return Found(rows, after)


def page_ascending(
    collection: Collection[Document],
    index: str,
    fields: tuple[str, ...],
    tenant: str,
    query: Document,
    after: Position | None,
    limit: int,
) -> RowPage[Any]:
    """One page of a tenant's documents, along an index whose `fields` start with the tenant."""
    equal = {} if tenant == EVERY_TENANT else {"tenant": tenant}
    scan = Scan(collection, index, equal, fields[len(equal) :], ascending=True)
    return walk([scan], query, None, after, limit)


def bad_cursor() -> InvalidInput:
    return InvalidInput("the cursor is not from this listing: pass on the last page's, unchanged")


def _widest(
    scans: Sequence[Scan], floor: Position | None, after: Position | None, window: int
) -> tuple[Scan, Position | None]:
    """Return the scan that gets furthest in `window` entries, and where it stops, if it does."""
    reaches = []
    for scan in scans:
        keys = dict.fromkeys(scan.order, 1)
        last = _take(scan.find({}, keys, floor, after).skip(window), 1)
        if not last:
            return scan, None
        reaches.append((scan, scan.position(last[0])))
    return min(reaches, key=lambda reach: reach[1][0])


def _take(cursor: Cursor[Document], limit: int) -> list[Document]:
    return list(cursor.limit(limit).batch_size(limit + 1))


def _value_at(row: Any, path: str) -> Any:
    for name in path.split("."):
        row = row.get(name) if isinstance(row, dict) else None
    return row
