"""The format version and the indexes."""

import pymongo
from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError

from outbox.model.format import EVENT_ID_INDEX, FORMAT_VERSION, check_format
from outbox.model.names import Status
from outbox.store.collections import (
    PRESENT,
    Collections,
    Document,
    among,
    is_standalone,
)
from outbox.store.events import DUPLICATE
from outbox.store.stats_health import UNWELL
from outbox.store.stats_series import KEEP_POINTS

_BUILD_TIMEOUT = 3600
_FORGET_WORKERS_AFTER = 3600
_FAILED = {"status": "FAILED"}


def _index(name: str, *fields: str, unique: bool = False) -> IndexModel:
    return IndexModel([(field, 1) for field in fields], name=name, unique=unique)


def _partial(name: str, *fields: str, unique: bool = False) -> IndexModel:
    """Holds only the documents that have the first field, so finished work costs it nothing."""
    keys = [(field, 1) for field in fields]
    return IndexModel(keys, name=name, unique=unique, partialFilterExpression={fields[0]: PRESENT})


def _by_time(name: str, *fields: str, only: Document | None = None) -> IndexModel:
    """For listings. It holds an event from its first claim on, so a producer does not pay."""
    keys = [(field, 1) for field in (*fields, "outbox.receivedAt", "_id")]
    claimed = {"outbox.receivedAt": PRESENT} | (only or {})
    return IndexModel(keys, name=name, partialFilterExpression=claimed)


INDEXES: dict[str, list[IndexModel]] = {
    "events": [
        EVENT_ID_INDEX,
        _index("queue", "status", "seq", "_id"),
        _partial("key", "outbox.eventId", "outbox.tenant", unique=True),
        _partial("retention", "retainFrom"),
        _by_time("received"),
        _by_time("tenant", "outbox.tenant"),
        _by_time("routing_key", "routingKey"),
        _by_time("ordering_key", "orderingKey", only={"orderingKey": PRESENT}),
        _by_time("troubled", "status", only={"status": among(["FAILED", "UNROUTED"])}),
    ],
    "deliveries": [
        _index("event", "event"),
        _index("endpoint", "endpoint", "status", "_id"),
        _partial("ready", "readyFor", "dueAt", "_id"),
        _partial("later", "wakeAt"),
        _partial("claimed", "claimExpiresAt", "endpoint", "worker"),
        _partial("unsettled", "settleAt"),
        _partial("waiting", "waitingIn", "seq", "event", "_id"),
        _partial("head", "headOf", unique=True),
        _partial("orphaned", "orphanedAt"),
        _index("tenant", "tenant", "_id"),
        IndexModel(["status", "_id"], name="failed", partialFilterExpression=_FAILED),
        IndexModel(["tenant", "status"], name="tenant_failed", partialFilterExpression=_FAILED),
        IndexModel(
            "expiresAt",
            name="expiry",
            partialFilterExpression={"expiresAt": PRESENT, "status": "PENDING"},
        ),
    ],
    "attempts": [],
    "endpoints": [
        _index("name", "tenant", "name", unique=True),
        _index("tenant", "tenant", "_id"),
        _partial("announce", "announce"),
        IndexModel("tenant", name="unwell", partialFilterExpression=UNWELL),
    ],
    "exchanges": [_index("name", "tenant", "name", unique=True)],
    "bindings": [
        _index("binding", "tenant", "source", "key", "endpoint", "exchange", unique=True),
        _index("endpoint", "endpoint"),
    ],
    "tokens": [_index("tenant", "tenant", "_id")],
    "workers": [IndexModel("expiresAt", name="gone", expireAfterSeconds=_FORGET_WORKERS_AFTER)],
    "series": [IndexModel("at", name="old", expireAfterSeconds=int(KEEP_POINTS.total_seconds()))],
}


class Schema:
    def __init__(self, collections: Collections) -> None:
        self._collections = collections

    def check_format(self) -> None:
        check_format(self._collections.meta.find_one({"_id": "format"}))

    def is_standalone(self) -> bool:
        return is_standalone(self._collections.db)

    def prepare(self) -> None:
        """Create whatever is missing. Any number of processes may do so at once."""
        self.check_format()
        self._collections.meta.update_one(
            {"_id": "format"}, {"$setOnInsert": {"version": FORMAT_VERSION}}, upsert=True
        )
        self.create_indexes()

    def mend_after(self, error: Exception) -> None:
        """If `error` says that an index is gone, as with a dropped collection, make it again."""
        if "hint provided does not correspond to an existing index" in str(error):
            self.prepare()

    def missing_indexes(self) -> dict[str, list[IndexModel]]:
        missing = {}
        for name, wanted in INDEXES.items():
            present = self._collections.named(name).index_information() if wanted else {}
            if lacking := [index for index in wanted if index.document["name"] not in present]:
                missing[name] = lacking
        return missing

    def create_indexes(self) -> None:
        for name, indexes in self.missing_indexes().items():
            collection = self._collections.named(name)
            with pymongo.timeout(_BUILD_TIMEOUT):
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
            # One that a leader has accepted stays, else the earliest.
            {"$sort": {"outbox.eventId": -1, "seq": 1, "_id": 1}},
            {"$group": {"_id": key, "ids": {"$push": "$_id"}}},
            {"$match": {"ids.1": PRESENT}},
        ]
        failed = {
            "status": Status.FAILED,
            "lastError": DUPLICATE,
            "duplicateOf": "$eventId",
            "eventId": "$$REMOVE",
            "finishedAt": "$$NOW",
            "retainFrom": "$$NOW",
        }
        for group in events.aggregate(stages, allowDiskUse=True):
            events.update_many({"_id": among(group["ids"][1:])}, [{"$set": failed}])
