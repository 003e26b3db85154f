"""The collections, with the options that every read and write needs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import pymongo
from bson import CodecOptions, DatetimeConversion
from pymongo import ReadPreference, UpdateMany, UpdateOne, WriteConcern
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import BulkWriteError, DuplicateKeyError, WriteConcernError
from pymongo.read_concern import ReadConcern

Document = dict[str, Any]
Update = Document | list[Document]

DUPLICATE_KEY = 11000
# A hint that also spares the planner from racing other indexes on every call.
BY_ID = "_id_"
PRESENT = {"$exists": True}
ABSENT = {"$exists": False}

# Producers write from any language: nothing that they store may fail a whole read.
_CODEC: CodecOptions[Document] = CodecOptions(
    tz_aware=True,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    unicode_decode_error_handler="surrogateescape",
)


class Write(NamedTuple):
    """The arguments of one `update_one`, for a caller that has its own session."""

    collection: str
    query: Document
    update: Document
    upsert: bool


class Collections:
    def __init__(self, db: Database[Any], prefix: str, *, in_transaction: bool = False) -> None:
        # A transaction has its own concerns, and PyMongo sends these too if its session is bound.
        level = None if in_transaction else "majority"
        self.db: Database[Document] = db.with_options(
            _CODEC, ReadPreference.PRIMARY, WriteConcern(level), ReadConcern(level)
        )
        self.prefix = prefix
        self.events = self.named("events")
        self.deliveries = self.named("deliveries")
        self.attempts = self.named("attempts")
        self.endpoints = self.named("endpoints")
        self.exchanges = self.named("exchanges")
        self.bindings = self.named("bindings")
        self.meta = self.named("meta")
        self.workers = self.named("workers")
        self.pulses = self.named("pulses")

    def named(self, name: str) -> Collection[Document]:
        return self.db[self.prefix + name]

    def snapshot_of(self, collection: Collection[Document]) -> Collection[Document]:
        """Without a snapshot, a scan could miss a document that changes meanwhile."""
        if self.is_standalone:
            return collection
        return collection.with_options(read_concern=ReadConcern("snapshot"))

    @cached_property
    def is_standalone(self) -> bool:
        """Such a server has no transactions, snapshot reads or change streams."""
        hello = self.db.command("hello")
        return "setName" not in hello and hello.get("msg") != "isdbgrid"


def among(values: Iterable[Any]) -> Document:
    return {"$in": list(values)}


def unset(*fields: str) -> Document:
    return dict.fromkeys(fields, "")


def ids_under(prefix: str) -> Document:
    """Match the text `PREFIX:` with anything after it, as a range that an index can serve."""
    return {"$gt": f"{prefix}:", "$lt": f"{prefix};"}


def in_batches(rows: Iterator[Document], size: int) -> Iterator[list[Document]]:
    while batch := list(islice(rows, size)):
        yield batch


def in_timed_batches(
    rows: Iterator[Document], size: int, seconds: float
) -> Iterator[list[Document]]:
    """Each batch is read under its own time limit, which does not bind the caller's work."""
    while True:
        with pymongo.timeout(seconds):
            batch = list(islice(rows, size))
        if not batch:
            return
        yield batch


def insert_unless_taken(collection: Collection[Document], document: Document) -> bool:
    """Return False if a unique index refuses the document."""
    try:
        collection.insert_one(document)
    except DuplicateKeyError:
        return False
    return True


def update_and_read(
    collection: Collection[Document],
    query: Document,
    update: Update,
    fields: Document | None = None,
) -> list[Document]:
    """The one document that `query` names by `_id`, as it is afterwards, if it matched.

    Not `find_one_and_update`: to be able to retry that, the server stores a copy of the document.
    """
    reply = collection.database.command(
        {
            "findAndModify": collection.name,
            "query": query,
            "update": update,
            "new": True,
            "fields": fields or {},
            "hint": BY_ID,
            "writeConcern": collection.write_concern.document,
        },
        codec_options=collection.codec_options,
    )
    if error := reply.get("writeConcernError"):
        raise WriteConcernError(error["errmsg"], error["code"], error)
    return [reply["value"]] if reply["value"] else []


def update_each(collection: Collection[Document], writes: Sequence[tuple[Document, Update]]) -> int:
    """Make several updates by `_id` in one round trip, and return how many documents matched."""
    if len(writes) == 1:
        return collection.update_many(*writes[0], hint=BY_ID).matched_count
    updates = [UpdateMany(query, update, hint=BY_ID) for query, update in writes]
    try:
        return collection.bulk_write(updates, ordered=False).matched_count if updates else 0
    except BulkWriteError as error:
        duplicates_in(error)
        raise DuplicateKeyError(str(error), DUPLICATE_KEY) from error


def write_ignoring_duplicates(
    collection: Collection[Document], updates: Sequence[UpdateOne | UpdateMany]
) -> bool:
    """Returns False if a write met a duplicate key."""
    try:
        if updates:
            collection.bulk_write(updates, ordered=False)
    except BulkWriteError as error:
        return not duplicates_in(error)
    return True


def duplicates_in(error: BulkWriteError) -> set[int]:
    """The positions that met a duplicate key. Raises `error` if anything else went wrong."""
    failures = error.details["writeErrors"]
    if error.details["writeConcernErrors"] or any(f["code"] != DUPLICATE_KEY for f in failures):
        raise error
    return {failure["index"] for failure in failures}
