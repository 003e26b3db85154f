"""The format's version, how far its migration is, and creating the indexes."""

from datetime import datetime
from typing import Literal

import pymongo
from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError, OperationFailure

from outbox.errors import NotMigrated
from outbox.model.format import EVENT_ID_INDEX, FORMAT_VERSION, check_format
from outbox.model.names import Status
from outbox.store.collections import PRESENT, Collections, Document, among
from outbox.store.events.states import DEAD_LETTER, DUPLICATE, UNANNOUNCED
from outbox.store.indexes import INDEXES, wanted_beside
from outbox.store.schema_faults import BLOCKING, IndexFields, find_schema_faults

# A migration converts these in turn: what delivery needs, and then finished work.
Part = Literal["open", "history"]
_PARTS: list[Part] = ["open", "history"]

_FORMAT = {"_id": "format"}
_BUILD_TIMEOUT_SECONDS = 3600
_INDEX_CONFLICTS = (85, 86)


class Schema:
    def __init__(self, collections: Collections) -> None:
        self._collections = collections

    def check_format(self) -> None:
        check_format(self._collections.meta.find_one(_FORMAT))

    def unconverted(self) -> list[Part]:
        """What a migration has yet to convert. A newer format is refused."""
        document = self._collections.meta.find_one(_FORMAT)
        check_format(document)
        if document is None:
            return []
        return _PARTS if document["version"] < FORMAT_VERSION else document.get("unconverted", [])

    def check_migrated(self) -> None:
        if "open" in self.unconverted():
            raise NotMigrated(
                f"the database is not yet migrated to format {FORMAT_VERSION}: stop the workers of "
                "the old release, then start a new worker or run `outbox init`"
            )

    def raise_version(self) -> None:
        self._collections.meta.update_one(
            _FORMAT | {"version": {"$lt": FORMAT_VERSION}},
            {"$set": {"version": FORMAT_VERSION, "unconverted": _PARTS}},
        )

    def mark_converted(self, part: Part) -> None:
        self._collections.meta.update_one(
            _FORMAT | {"version": FORMAT_VERSION}, {"$pull": {"unconverted": part}}
        )

    def old_workers(self, now: datetime) -> list[str]:
        """The live workers of an older format, in any environment."""
        query = {"format": {"$not": {"$gte": FORMAT_VERSION}}, "expiresAt": {"$gt": now}}
        return sorted(self._collections.workers.distinct("_id", query))

    def is_standalone(self) -> bool:
        return self._collections.is_standalone

    def server_hello(self) -> Document:
        return self._collections.db.command("hello")

    def is_initialised(self) -> bool:
        """Whether `outbox init` or a worker has run on this database."""
        return self._collections.meta.find_one(_FORMAT) is not None

    def prepare(self) -> None:
        """Create whatever is missing. Any number of processes may do so at once."""
        self._collections.meta.update_one(
            _FORMAT, {"$setOnInsert": {"version": FORMAT_VERSION}}, upsert=True
        )
        self.check_migrated()
        try:
            self.create_indexes()
        except OperationFailure as error:
            if error.code in _INDEX_CONFLICTS:
                self.check_collections()
            raise

    def check_collections(self, outdated: IndexFields | None = None) -> None:
        """Refuse a collation or an index of somebody else's under which the outbox cannot work."""
        for fault in find_schema_faults(self._collections, outdated):
            if fault.cause in BLOCKING:
                raise fault.as_error()

    def mend_after(self, error: Exception) -> None:
        """If `error` says that an index is gone, as with a dropped collection, make it again."""
        if "hint provided does not correspond to an existing index" in str(error):
            self.prepare()

    def missing_indexes(self) -> dict[str, list[IndexModel]]:
        missing = {}
        for name in INDEXES:
            present = self._collections.named(name).index_information() if INDEXES[name] else {}
            wanted = wanted_beside(present, name)
            if lacking := [index for index in wanted if index.document["name"] not in present]:
                missing[name] = lacking
        return missing

    def create_indexes(self) -> None:
        for name, indexes in self.missing_indexes().items():
            collection = self._collections.named(name)
            with pymongo.timeout(_BUILD_TIMEOUT_SECONDS):
                try:
                    collection.create_indexes(indexes)
                except DuplicateKeyError:
                    if EVENT_ID_INDEX not in indexes:
                        raise
                    self._fail_early_duplicates()
                    collection.create_indexes(indexes)

    def _fail_early_duplicates(self) -> None:
        """Producers may have inserted an eventId twice before any index could refuse it."""
        events = self._collections.events
        key = {"eventId": "$eventId", "tenant": {"$ifNull": ["$tenant", None]}}
        stages: list[Document] = [
            {"$match": EVENT_ID_INDEX.document["partialFilterExpression"]},
            # The event that a poller has claimed stays. If there is none, the earliest does.
            {"$sort": {"outbox.eventId": -1, "seq": 1, "_id": 1}},
            {"$group": {"_id": key, "ids": {"$push": "$_id"}}},
            {"$match": {"ids.1": PRESENT}},
        ]
        failed = {
            "status": Status.FAILED,
            "lastError": DUPLICATE,
            DEAD_LETTER: UNANNOUNCED,
            "duplicateOf": "$eventId",
            "eventId": "$$REMOVE",
            "finishedAt": "$$NOW",
            "retainFrom": "$$NOW",
        }
        for group in events.aggregate(stages, allowDiskUse=True):
            events.update_many({"_id": among(group["ids"][1:])}, [{"$set": failed}])
