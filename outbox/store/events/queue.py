"""Reading the events that wait to be routed in one order, although the index keeps lanes apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from bson import MaxKey, MinKey, ObjectId
from pymongo.collection import Collection
from pymongo.cursor import Cursor

from outbox.model.delivery import can_address
from outbox.model.fields import tenant_spellings
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import Document, among
from outbox.store.paging import Position, Scan

BY_TURN = ("seq", "_id")
_LANE = ("status", "tenant", "routingKey")
_KEY = (*_LANE, *BY_TURN)
_MOST_LANES = 100


@dataclass(frozen=True, slots=True)
class QueueScan(Scan):
    """MongoDB merges the lanes in order if `equal` names them all, and otherwise sorts them."""

    def find(
        self, query: Document, fields: Document | None, low: Position | None, high: Position | None
    ) -> Cursor[Document]:
        """Unlike a query's $lt, an expression orders every type."""
        place = ["$seq", "$_id"]
        bounds: list[Document] = []
        if low:
            bounds += [{"$gte": [place, {"$literal": low}]}]
            bounds += [] if low[0] is None else [{"$gte": ["$seq", {"$literal": low[0]}]}]
        if high:
            bounds += [{"$lt": [place, {"$literal": high}]}]
            # MongoDB can seek only to a bound on one field. Without a `seq`, the `_id` decides.
            field = int(high[0] is None)
            bounds += [{"$lte": [place[field], {"$literal": high[field]}]}]
        return self._sorted({"$and": [query, self.equal, *({"$expr": b} for b in bounds)]}, fields)


def scan_queue(
    events: Collection[Document],
    statuses: Sequence[str | None],
    tenant: str = EVERY_TENANT,
    routing_key: str | None = None,
    *,
    ascending: bool = False,
) -> QueueScan:
    known: list[Sequence[Any]] = [statuses]
    if tenant != EVERY_TENANT:
        known.append(tenant_spellings(tenant))
    lanes = list(islice(_lanes(events, known), _MOST_LANES + 1))
    if len(lanes) <= _MOST_LANES and all(_is_plain(value) for lane in lanes for value in lane):
        known = [list(dict.fromkeys(lane[n] for lane in lanes)) for n in range(len(_LANE))]
    equal = {name: among(values) for name, values in zip(_LANE, known, strict=False)}
    if routing_key is not None:
        equal["routingKey"] = among([routing_key])
    return QueueScan(events, "queue", equal, BY_TURN, ascending)


def _lanes(events: Collection[Document], known: list[Sequence[Any]]) -> Iterator[list[Any]]:
    """Yield the lanes that start with any of the known values, at one index key each."""
    for prefix in product(*known):
        start, end = _bound(prefix, MinKey()), _bound(prefix, MaxKey())
        keys = events.find(limit=-1, return_key=True, hint="queue").max(end)
        while key := next(keys.clone().min(start), None):
            yield (lane := [key[name] for name in _LANE])
            if not all(map(_is_plain, lane)):
                return
            start = _bound(lane, MaxKey())


def _bound(values: Sequence[Any], padding: Any) -> list[tuple[str, Any]]:
    return list(zip(_KEY, [*values, *[padding] * len(_KEY)], strict=False))


def _is_plain(value: Any) -> bool:
    """Whether a query can name the value, with no other meaning."""
    return value is None or (isinstance(value, str | int | bytes | ObjectId) and can_address(value))
