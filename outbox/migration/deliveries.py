"""Gives the deliveries of format 1 their lane, their line, their size and their bucket."""

import sys
from collections import defaultdict
from contextlib import suppress

from outbox.errors import InvalidEvent
from outbox.model.customers import CUSTOMER_PREFIX
from outbox.model.delivery import attempt_id, id_bytes
from outbox.model.event import ordering_key_of
from outbox.model.names import DEFAULT_TENANT, Status, bucket_of
from outbox.model.payload import to_body
from outbox.store import Store
from outbox.store.collections import (
    ABSENT,
    PRESENT,
    Document,
    Update,
    among,
    in_batches,
    update_each,
)
from outbox.store.deliveries.rows import OWN_LANE

OPEN = {"status": among([Status.PENDING, Status.CLAIMED])}
# A finished delivery may still have to be settled, or to hand its ordering key to the next.
IN_USE = {"$or": [OPEN, *({name: PRESENT} for name in ("settleAt", "headOf", "claimExpiresAt"))]}

_BATCH = 500


def add_lanes(store: Store) -> None:
    """A lane replaces `readyFor` and `wakeAt`. `dueAt` has the delivery's place in it already."""
    old = {"status": Status.PENDING, "$or": [{"readyFor": PRESENT}, {"wakeAt": PRESENT}]}
    update = {"lane": OWN_LANE, "readyFor": "$$REMOVE", "wakeAt": "$$REMOVE"}
    store.collections.deliveries.update_many(old, [{"$set": update}])


def split_shared_lines(store: Store) -> None:
    """Move the ordered deliveries of customers' events to lines of their own.

    In format 1 they shared each ordering key with the application's events.
    """
    events, deliveries = store.collections.events, store.collections.deliveries
    is_open = [{"status": {"$ne": Status.DONE}}, {"headOf": PRESENT}]
    query = {"line": PRESENT, "tenant": {"$ne": DEFAULT_TENANT}, "$or": is_open}
    # The longest go first, since one key's new line may be the old line of a longer key.
    fields = {"event": 1, "line": 1, "length": {"$strLenBytes": "$line"}}
    stages: list[Document] = [{"$match": query}, {"$project": fields}, {"$sort": {"length": -1}}]
    for rows in in_batches(deliveries.aggregate(stages, allowDiskUse=True), _BATCH):
        by_token = {"_id": among(row["event"] for row in rows), "byTenant": True}
        theirs = events.find(by_token, ["orderingKey"])
        keys = {id_bytes(event["_id"]): ordering_key_of(event) for event in theirs}
        if not (moving := [row for row in rows if keys.get(id_bytes(row["event"]))]):
            continue
        # One half of a split line has no head. Settling gives it one.
        waiting = {"waitingIn": among({row["line"] for row in moving}), "settleAt": None}
        deliveries.update_many(waiting, {"$set": {"settleAt": store.clock.now()}})
        update_each(deliveries, [_to_own_line(row, keys[id_bytes(row["event"])]) for row in moving])


def _to_own_line(row: Document, key: str | None) -> tuple[Document, Update]:
    endpoint, tenant, _ = row["line"].split(":", 2)
    own = {"$literal": f"{endpoint}:{tenant}:{CUSTOMER_PREFIX}{key}"}
    fields = ("line", "waitingIn", "headOf")
    move = {name: {"$cond": [f"${name}", own, "$$REMOVE"]} for name in fields}
    return {"_id": row["_id"]}, [{"$set": move}]


def add_sizes(store: Store, among_these: Document) -> None:
    """Release 0.1 stored no size of the body. A finished delivery needs one for its replay."""
    events, deliveries = store.collections.events, store.collections.deliveries
    no_size = {"size": ABSENT}
    found = deliveries.find(among_these | no_size, ["event"], batch_size=_BATCH)
    for rows in in_batches(found, _BATCH):
        sizes = {}
        for event in events.find({"_id": among(row["event"] for row in rows)}, ["payload"]):
            # A user may have deleted the event, or spoilt it. Then nothing will be sent.
            with suppress(InvalidEvent):
                body = to_body(event.get("payload"), sys.maxsize, stored=True)
                sizes[id_bytes(event["_id"])] = len(body)
        changes = {row["_id"]: {"size": sizes.get(id_bytes(row["event"]), 0)} for row in rows}
        update_each(
            deliveries, [({"_id": id_} | no_size, {"$set": one}) for id_, one in changes.items()]
        )


def add_buckets(store: Store, among_these: Document) -> None:
    """Pollers and shards find a delivery and its attempts by their bucket."""
    deliveries, attempts = store.collections.deliveries, store.collections.attempts
    fields = ["endpoint", "tenant", "attempts"]
    found = deliveries.find(among_these | {"bucket": ABSENT}, fields, batch_size=_BATCH)
    for rows in in_batches(found, _BATCH):
        buckets = store.shards.buckets({row["endpoint"] for row in rows})
        delivery_ids: dict[int, list[str]] = defaultdict(list)
        attempt_ids: dict[int, list[str]] = defaultdict(list)
        for row in rows:
            bucket = buckets[row["endpoint"]] or bucket_of(row["tenant"])
            delivery_ids[bucket].append(row["_id"])
            attempt_ids[bucket] += (attempt_id(row["_id"], n + 1) for n in range(row["attempts"]))
        # The deliveries come last, since a delivery's bucket shows that its attempts are done.
        for collection, ids in ((attempts, attempt_ids), (deliveries, delivery_ids)):
            update_each(
                collection, [({"_id": among(ids[n])}, {"$set": {"bucket": n}}) for n in ids]
            )
