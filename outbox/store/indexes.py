"""Every index, by collection."""

from collections.abc import Container

from pymongo import IndexModel

from outbox.model.format import EVENT_ID_INDEX
from outbox.store.catalog.tenants import REMEMBER_ERASURE
from outbox.store.collections import PRESENT, Document, among
from outbox.store.events.states import DEAD_LETTER, QUEUED, TO_ROUTE
from outbox.store.monitoring.health import UNWELL
from outbox.store.monitoring.series import KEEP_POINTS

_FORGET_WORKERS_AFTER_SECONDS = 3600
_FORGET_TOKENS_SECONDS = 86_400
# A DONE delivery has a claim for the moment in which it hands its line to the next.
_OPEN = {"$or": [{"status": among(["PENDING", "CLAIMED", "FAILED"])}, {"claimExpiresAt": PRESENT}]}
_UNSETTLED = {"$or": [{"settleAt": PRESENT}, {"status": "PENDING", "expiresAt": PRESENT}]}


def _index(name: str, *fields: str, unique: bool = False) -> IndexModel:
    return IndexModel([(field, 1) for field in fields], name=name, unique=unique)


def _partial(name: str, *fields: str, unique: bool = False) -> IndexModel:
    """Holds only the documents that have the first field, so finished work costs it nothing."""
    keys = [(field, 1) for field in fields]
    return IndexModel(keys, name=name, unique=unique, partialFilterExpression={fields[0]: PRESENT})


def _only(name: str, only: Document, *fields: str) -> IndexModel:
    return IndexModel(list(fields), name=name, partialFilterExpression=only)


def _by_time(name: str, *fields: str, only: Document | None = None) -> IndexModel:
    """For listings. It holds an event from its first claim on, so a producer does not pay."""
    claimed = {"outbox.receivedAt": PRESENT} | (only or {})
    return _only(name, claimed, *fields, "outbox.receivedAt", "_id")


INDEXES: dict[str, list[IndexModel]] = {
    "events": [
        EVENT_ID_INDEX,
        _only("queue", QUEUED, "status", "tenant", "routingKey", "seq", "_id"),
        _only(
            "in_order", TO_ROUTE | {"orderingKey": PRESENT}, "tenant", "seq", "_id", "orderingKey"
        ),
        _partial("key", "outbox.eventId", "outbox.tenant", unique=True),
        _only("retained", {"retainFrom": PRESENT}, DEAD_LETTER, "retainFrom", "outbox.bucket"),
        _by_time("received"),
        _by_time("tenant", "outbox.tenant"),
        _by_time("routing_key", "routingKey"),
        _by_time("ordering_key", "orderingKey", only={"orderingKey": PRESENT}),
        _by_time("troubled", "status", only={"status": among(["FAILED", "ROUTED", "UNROUTED"])}),
    ],
    "deliveries": [
        _index("endpoint", "endpoint", "_id"),
        _index("tenant", "tenant", "_id"),
        _partial("due", "lane", "bucket", "dueAt", "seq", "event"),
        _only("open", _OPEN, "status", "endpoint", "_id", "bucket"),
        # Without the status as a key, MongoDB 6.0 reads each document that it counts.
        _only("failed", {"status": "FAILED"}, "tenant", "_id", "status"),
        _only("unsettled", _UNSETTLED, "settleAt", "expiresAt", "bucket"),
        _partial("waiting", "waitingIn", "bucket", "seq", "event", "_id"),
        _partial("head", "headOf", unique=True),
    ],
    "attempts": [],
    "endpoints": [
        _index("name", "tenant", "name", unique=True),
        IndexModel(
            ["tenant", "portalName"],
            name="portal_name",
            unique=True,
            partialFilterExpression={"portal": True, "portalName": PRESENT},
        ),
        _index("tenant", "tenant", "_id"),
        _partial("announce", "announce"),
        IndexModel("tenant", name="not_healthy", partialFilterExpression=UNWELL),
        _partial("circuit_changes", "circuitChanges.id"),
        _partial("backfilling", "backfill.running"),
    ],
    "exchanges": [_index("name", "tenant", "name", unique=True)],
    "bindings": [
        _index("binding", "tenant", "source", "key", "endpoint", "exchange", unique=True),
        _index("endpoint", "endpoint"),
    ],
    "tokens": [
        _index("tenant", "tenant", "_id"),
        IndexModel("expiresAt", name="expired", expireAfterSeconds=_FORGET_TOKENS_SECONDS),
    ],
    "audit": [
        _index("tenant", "tenant", "_id"),
        IndexModel("expiresAt", name="old", expireAfterSeconds=0),
    ],
    "tenants": [
        IndexModel("erasedAt", name="old", expireAfterSeconds=int(REMEMBER_ERASURE.total_seconds()))
    ],
    "workers": [
        IndexModel("expiresAt", name="gone", expireAfterSeconds=_FORGET_WORKERS_AFTER_SECONDS)
    ],
    "series": [IndexModel("at", name="old", expireAfterSeconds=int(KEEP_POINTS.total_seconds()))],
}

SHARD_KEYS: dict[str, Document] = {
    "events": {"tenant": "hashed"},
    "deliveries": {"bucket": 1},
    "attempts": {"bucket": 1},
}
_SHARD_KEY = "shard_key"


def _unique_on_shards(name: str, only: Document, *fields: str) -> IndexModel:
    return IndexModel(list(fields), name=name, unique=True, partialFilterExpression=only)


# Shards keep an index unique only if it starts with the shard key. So each unique one gets a twin.
SHARDED_INDEXES = {name: [IndexModel(key, name=_SHARD_KEY)] for name, key in SHARD_KEYS.items()}
SHARDED_INDEXES["events"] += [
    _unique_on_shards(
        "unique_event_id", EVENT_ID_INDEX.document["partialFilterExpression"], "tenant", "eventId"
    ),
    _unique_on_shards("unique_key", {"outbox.eventId": PRESENT}, "tenant", "outbox.eventId"),
]
SHARDED_INDEXES["deliveries"] += [
    _unique_on_shards("unique_head", {"headOf": PRESENT}, "bucket", "headOf")
]


def wanted_beside(present: Container[str], collection: str) -> list[IndexModel]:
    """The indexes of a collection, which is sharded if its shard key is among those present."""
    if _SHARD_KEY not in present or collection not in SHARD_KEYS:
        return INDEXES[collection]
    options: list[Document] = [model.document | {"unique": False} for model in INDEXES[collection]]
    return [IndexModel(one.pop("key"), **one) for one in options] + SHARDED_INDEXES[collection]
