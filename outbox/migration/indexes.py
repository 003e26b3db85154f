"""Brings the indexes to what `store/indexes.py` declares, and leaves the user's own alone."""

from pymongo import IndexModel
from pymongo.collection import Collection

from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.indexes import INDEXES
from outbox.store.schema_faults import Index, is_among, is_twin

# The fields of each index that a release of format 1 made, by collection and name.
RELEASED = {
    "events": {
        "event_id": "eventId tenant",
        "queue": "status seq _id",
        "to_route": "tenant seq _id",
        "key": "outbox.eventId outbox.tenant",
        "retention": "retainFrom",
        "received": "outbox.receivedAt _id",
        "tenant": "outbox.tenant outbox.receivedAt _id",
        "routing_key": "routingKey outbox.receivedAt _id",
        "ordering_key": "orderingKey outbox.receivedAt _id",
        "unrouted": "status filteredBy exchange outbox.tenant",
        "troubled": "status outbox.receivedAt _id",
    },
    "deliveries": {
        "event": "event",
        "endpoint": "endpoint status _id",
        "ready": "readyFor dueAt _id",
        "later": "wakeAt",
        "claimed": "claimExpiresAt endpoint worker",
        "unsettled": "settleAt",
        "waiting": "waitingIn seq event _id",
        "head": "headOf",
        "orphaned": "orphanedAt",
        "tenant": "tenant _id",
        "failed": "status _id",
        "tenant_failed": "tenant status",
        "expiry": "expiresAt",
    },
    "endpoints": {
        "name": "tenant name",
        "tenant": "tenant _id",
        "announce": "announce",
        "unwell": "tenant",
        "not_healthy": "tenant",
        "circuit_changes": "circuitChanges.id",
        "backfilling": "backfill.running",
    },
    "exchanges": {"name": "tenant name"},
    "bindings": {"binding": "tenant source key endpoint exchange", "endpoint": "endpoint"},
    "tokens": {"tenant": "tenant _id", "expired": "expiresAt"},
    "audit": {"tenant": "tenant _id", "old": "expiresAt"},
    "workers": {"gone": "expiresAt"},
    "series": {"old": "at"},
}

# A stand-in keeps a unique index's rule while that is rebuilt. MongoDB refuses two equal indexes,
# so the stand-in has this field as well, which no document has.
_STAND_IN = "outboxMigration"


def build_new(store: Store) -> None:
    """Build what cannot get in the old workers' way, so that they deliver meanwhile."""
    for name, missing in store.schema.missing_indexes().items():
        collection = store.collections.named(name)
        present = list(collection.list_indexes())
        harmless = [
            model
            for model in missing
            if not model.document.get("unique")
            and "expireAfterSeconds" not in model.document
            and not any(is_twin(index, model.document) for index in present)
        ]
        if harmless:
            collection.create_indexes(harmless)


def replace_old(store: Store) -> None:
    """An old index that is unique goes only after a stand-in for it is built."""
    for name, released in RELEASED.items():
        collection = store.collections.named(name)
        wanted = {model.document["name"]: model.document for model in INDEXES.get(name, ())}
        for index in list(collection.list_indexes()):
            if is_among(index, released) and not _is_as_declared(index, wanted.get(index["name"])):
                if index.get("unique"):
                    _build_stand_in(collection, index)
                collection.drop_index(index["name"])
    store.schema.create_indexes()
    for name in RELEASED:
        collection = store.collections.named(name)
        for index in list(collection.list_indexes()):
            if _STAND_IN in index["key"]:
                collection.drop_index(index["name"])


def _is_as_declared(index: Index, declared: Index | None) -> bool:
    return (
        declared is not None
        and is_twin(index, declared)
        and index.get("expireAfterSeconds") == declared.get("expireAfterSeconds")
    )


def _build_stand_in(collection: Collection[Document], index: Index) -> None:
    options = {name: index[name] for name in ("partialFilterExpression",) if name in index}
    keys = [*index["key"].items(), (_STAND_IN, 1)]
    stand_in = IndexModel(keys, name=f"{index['name']}_stand_in", unique=True, **options)
    collection.create_indexes([stand_in])
