"""Every index, by collection."""

from pymongo import IndexModel

from outbox.model.format import EVENT_ID_INDEX
from outbox.store.catalog.tenants import REMEMBER_ERASURE
from outbox.store.collections import (
    PRESENT,
    Document,
    among,
)
from outbox.store.events.states import DEAD_LETTER, TO_ROUTE
from outbox.store.monitoring.backlog import UNROUTED_WITHOUT_FILTER
from outbox.store.monitoring.health import UNWELL
from outbox.store.monitoring.series import KEEP_POINTS

_FORGET_WORKERS_AFTER = 3600
_FORGET_TOKENS_AFTER = 86_400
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
        IndexModel(["tenant", "seq", "_id"], name="to_route", partialFilterExpression=TO_ROUTE),
        _partial("key", "outbox.eventId", "outbox.tenant", unique=True),
        IndexModel(
            [DEAD_LETTER, "retainFrom"],
            name="retained",
            partialFilterExpression={"retainFrom": PRESENT},
        ),
        _by_time("received"),
        _by_time("tenant", "outbox.tenant"),
        _by_time("routing_key", "routingKey"),
        _by_time("ordering_key", "orderingKey", only={"orderingKey": PRESENT}),
        IndexModel(
            ["status", "filteredBy", "exchange", "outbox.tenant"],
            name="unrouted",
            partialFilterExpression=UNROUTED_WITHOUT_FILTER,
        ),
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
        IndexModel("expiresAt", name="expired", expireAfterSeconds=_FORGET_TOKENS_AFTER),
    ],
    "audit": [
        _index("tenant", "tenant", "_id"),
        IndexModel("expiresAt", name="old", expireAfterSeconds=0),
    ],
    "tenants": [
        IndexModel("erasedAt", name="old", expireAfterSeconds=int(REMEMBER_ERASURE.total_seconds()))
    ],
    "workers": [IndexModel("expiresAt", name="gone", expireAfterSeconds=_FORGET_WORKERS_AFTER)],
    "series": [IndexModel("at", name="old", expireAfterSeconds=int(KEEP_POINTS.total_seconds()))],
}
