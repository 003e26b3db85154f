"""The sources, from which providers' webhooks come in. An `_id` is `TENANT:NAME`."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict, cast

from pymongo import WriteConcern

from outbox.model.names import EVERY_TENANT
from outbox.security import SecretBox
from outbox.store.collections import BY_ID, Collections, Document, ids_under, insert_unless_taken
from outbox.store.paging import Position, RowPage, Scan, walk

# The current `key` comes first. Each older one has the time `until` which it is accepted.
Keys = Sequence[Document]


class SourceRow(TypedDict):
    _id: str
    provider: str
    description: str
    options: dict[str, str]
    sealed: bytes
    overlapUntil: datetime | None
    createdAt: datetime
    # Each has `reason`, `count` and `at`, under a hash of the reason.
    refusals: dict[str, Document]


def keys_of(row: SourceRow, box: SecretBox) -> Keys:
    return cast(Keys, box.open(row["_id"], row["sealed"])["keys"])


def sealed_with(row: SourceRow, keys: Keys, box: SecretBox) -> SourceRow:
    return row | {"sealed": box.seal(row["_id"], {"keys": keys})}


class Sources:
    def __init__(self, collections: Collections) -> None:
        self._sources = collections.named("sources")

    def insert(self, row: SourceRow) -> bool:
        """Return False if the name is taken."""
        return insert_unless_taken(self._sources, dict(row))

    def find(self, source_id: str) -> SourceRow | None:
        return cast(SourceRow | None, self._sources.find_one({"_id": source_id}))

    def all(self) -> list[SourceRow]:
        return cast(list[SourceRow], self._sources.find().to_list())

    def count(self, tenant: str) -> int:
        return self._sources.count_documents({"_id": ids_under(tenant)})

    def page(self, tenant: str, after: Position | None, limit: int) -> RowPage[SourceRow]:
        scan = Scan(self._sources, BY_ID, {}, ("_id",), ascending=True)
        if tenant == EVERY_TENANT:
            return walk([scan], {}, None, after, limit)
        return walk([scan], {"_id": ids_under(tenant)}, None, after or [f"{tenant}:"], limit)

    def replace_if_unchanged(self, old: SourceRow, new: SourceRow) -> bool:
        """Every change seals anew, with a new nonce, so `sealed` serves as the revision."""
        fields = {name: value for name, value in new.items() if name != "refusals"}
        query = {"_id": old["_id"], "sealed": old["sealed"]}
        return self._sources.update_one(query, {"$set": fields}).matched_count == 1

    def note_refusal(self, source_id: str, key: str, reason: str, now: datetime) -> None:
        update = {
            "$set": {f"refusals.{key}.reason": reason, f"refusals.{key}.at": now},
            "$inc": {f"refusals.{key}.count": 1},
        }
        # Anyone can cause this write, so it does not wait for a majority.
        quick = self._sources.with_options(write_concern=WriteConcern(1))
        quick.update_one({"_id": source_id}, update)

    def delete(self, source_id: str) -> None:
        self._sources.delete_one({"_id": source_id})

    def delete_all(self, tenant: str) -> None:
        self._sources.delete_many({"_id": ids_under(tenant)})
