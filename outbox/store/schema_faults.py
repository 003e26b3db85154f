"""Collations and indexes that somebody else made, and that get in the way of the outbox's own."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from outbox.errors import ConfigurationError
from outbox.model.format import check_collation
from outbox.store.collections import Collections
from outbox.store.indexes import INDEXES

Index = Mapping[str, Any]
# By collection and name, the fields of indexes with spaces between them.
IndexFields = Mapping[str, Mapping[str, str]]

# The outbox cannot work at all with one of these faults.
BLOCKING = ("loose_collation", "index_conflict")

# Only finished work has these fields.
_SET_WHEN_FINISHED = {"finishedAt", "retainFrom"}
_FINISHED = ("DONE", "FAILED", "UNROUTED")


class SchemaFault(NamedTuple):
    cause: Literal["loose_collation", "index_conflict", "ttl_index", "ttl_index_on_finished"]
    message: str
    fix: str

    def as_error(self) -> ConfigurationError:
        return ConfigurationError(f"{self.message} {self.fix}".removesuffix("."))


def find_schema_faults(
    collections: Collections, outdated: IndexFields | None = None
) -> Iterator[SchemaFault]:
    """`outdated` has the indexes that a migration is about to replace."""
    for name, models in INDEXES.items():
        collection = collections.named(name)
        present = list(collection.list_indexes())
        ours = {model.document["name"]: model.document for model in models}
        try:
            check_collation(collection.name, present)
        except ConfigurationError as error:
            found, _, fix = str(error).rpartition(": ")
            yield SchemaFault("loose_collation", f"In this database, {found}.", f"First {fix}.")
        for index in present:
            if outdated and is_among(index, outdated.get(name, {})):
                continue
            where = f"The index {index['name']} on {collection.name}"
            drop = f"Drop it with db.{collection.name}.dropIndex({json.dumps(index['name'])})"
            if conflict := _conflict(index, ours):
                fix = f"{drop}, then run `outbox init`."
                yield SchemaFault("index_conflict", f"{where} {conflict}.", fix)
            elif "expireAfterSeconds" in index and index["name"] not in ours:
                yield _ttl_fault(index, where, f"{drop}, and set OUTBOX_RETENTION instead.")


def _conflict(index: Index, ours: Mapping[str, Index]) -> str | None:
    if namesake := ours.get(index["name"]):
        return (
            None if _same_keys(index, namesake) else "has the name of one of ours, on other fields"
        )
    for name, wanted in ours.items():
        if is_twin(index, wanted) and not index.get("collation"):
            return f"is our index {name} under another name, and queries ask for it by name"
    return None


def is_twin(one: Index, other: Index) -> bool:
    """MongoDB keeps two indexes on the same fields only if one of these options differs."""
    options = ("unique", "sparse", "partialFilterExpression")
    return _same_keys(one, other) and all(
        (one.get(option) or None) == (other.get(option) or None) for option in options
    )


def is_among(index: Index, fields_by_name: Mapping[str, str]) -> bool:
    return fields_by_name.get(index["name"]) == " ".join(index["key"])


def _same_keys(one: Index, other: Index) -> bool:
    return list(one["key"].items()) == list(other["key"].items())


def _ttl_fault(index: Index, where: str, fix: str) -> SchemaFault:
    status = index.get("partialFilterExpression", {}).get("status")
    statuses = status.get("$in", [status.get("$eq")]) if isinstance(status, Mapping) else [status]
    if _SET_WHEN_FINISHED.issuperset(index["key"]) or all(one in _FINISHED for one in statuses):
        message = f"{where} is a TTL index. What it deletes can no longer be replayed or deduped."
        return SchemaFault("ttl_index_on_finished", message, fix)
    message = f"{where} is a TTL index, which also deletes what is not yet delivered."
    return SchemaFault("ttl_index", message, fix)
