"""Converts the failed, the erased and the unrouted events of format 1."""

from pymongo import UpdateOne

from outbox.model.delivery import NOT_DEAD, id_bytes
from outbox.model.names import DEFAULT_TENANT, Status
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.store import Store
from outbox.store.collections import ABSENT, PRESENT, in_batches, unset
from outbox.store.deliveries.rows import of_events
from outbox.store.events.candidates import tenant_of
from outbox.store.events.retention import identity_of
from outbox.store.events.states import ANNOUNCED, DEAD_LETTER

_BATCH = 500


def mark_dead_letters(store: Store) -> None:
    """Keep retention from removing them. No notices follow, since these failures are old."""
    events, deliveries = store.collections.events, store.collections.deliveries
    unmarked = {"status": Status.FAILED, "retainFrom": PRESENT, DEAD_LETTER: ABSENT}
    for batch in in_batches(events.find(unmarked, ["outbox", "retainFrom"]), _BATCH):
        failed = of_events(filter(None, map(identity_of, batch))) | {"status": Status.FAILED}
        is_dead: dict[bytes, bool] = {}
        for row in deliveries.find(failed, ["event", "reason"]):
            key = id_bytes(row["event"])
            is_dead[key] = is_dead.get(key) or row["reason"] not in NOT_DEAD
        marks = [
            UpdateOne(
                unmarked | {"_id": {"$eq": event["_id"]}, "retainFrom": event["retainFrom"]},
                [{"$set": {DEAD_LETTER: ANNOUNCED}}],
            )
            for event in batch
            if is_dead.get(id_bytes(event["_id"]), True)  # A malformed event has no delivery.
        ]
        if marks:
            events.bulk_write(marks, ordered=False)


def reopen_unrouted_tasks(store: Store) -> None:
    """An old worker finds no route for a task that an upgraded program has enqueued.

    Only `enqueue` writes `byTenant` as false. An event that a token of release 0.1 published on
    an exchange of the same name must not become a task.
    """
    unrouted = {"status": Status.UNROUTED, "outbox.receivedAt": PRESENT}
    query = unrouted | {"exchange": TASKS_EXCHANGE, "byTenant": False}
    for batch in in_batches(store.collections.events.find(query, ["_id"]), _BATCH):
        store.events.reroute_if_unrouted([event["_id"] for event in batch])


def correct_tenants(store: Store) -> None:
    """Format 1 gave the tenant `default` a malformed event whose own tenant was not text."""
    events = store.collections.events
    query = {"status": Status.FAILED, "outbox.tenant": DEFAULT_TENANT, "outbox.receivedAt": PRESENT}
    named = {"tenant": {"$exists": True, "$not": {"$type": ["string", "null"]}}}
    is_array = {"tenant": {"$type": "array"}}
    for event in events.find(query | {"$or": [named, is_array]}, ["tenant"]):
        update = {"$set": {"outbox.tenant": tenant_of(event) or ""}}
        events.update_many(query | {"_id": {"$eq": event["_id"]}}, update)


def remove_erased_headers(store: Store) -> None:
    """Format 1 put a text in place of an erased event's headers."""
    query = {"payloadErasedAt": PRESENT, "headers": "erased"}
    store.collections.events.update_many(query, {"$unset": unset("headers")})
