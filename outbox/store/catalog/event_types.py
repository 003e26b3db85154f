"""The catalogue of event types, which all tenants share."""

from functools import lru_cache
from typing import TypedDict, cast

from outbox.store.collections import BY_ID, Collections
from outbox.store.paging import Position, RowPage, Scan, walk


class EventTypeRow(TypedDict):
    """`example` and `schema` are JSON text, since their keys may start with `$`."""

    _id: str
    description: str
    example: str
    schema: str


class EventTypeCatalog:
    def __init__(self, collections: Collections) -> None:
        self._types = collections.named("event_types")

    def put(self, row: EventTypeRow) -> None:
        self._types.replace_one({"_id": row["_id"]}, row, upsert=True)

    def find(self, routing_key: str) -> EventTypeRow | None:
        return cast(EventTypeRow | None, self._types.find_one({"_id": routing_key}))

    def page(self, after: Position | None, limit: int) -> RowPage[EventTypeRow]:
        return walk([Scan(self._types, BY_ID, {}, ("_id",), True)], {}, None, after, limit)

    def keys(self) -> frozenset[str]:
        return _one_copy(frozenset(self._types.distinct("_id")))

    def delete(self, routing_key: str) -> bool:
        return self._types.delete_one({"_id": routing_key}).deleted_count == 1


@lru_cache(1)
def _one_copy(keys: frozenset[str]) -> frozenset[str]:
    """Equal sets become one object, which thousands of tenants' routing tables then share."""
    return keys
