"""Moves the ordered deliveries of customers' events to lines of their own, where later ones join.

In format 1 they shared each ordering key with the application's events.
"""

from itertools import islice

from outbox.model.customers import CUSTOMER_PREFIX
from outbox.model.delivery import id_bytes
from outbox.model.names import DEFAULT_TENANT, Status
from outbox.store import Store
from outbox.store.collections import PRESENT, Document, among, update_each

_BATCH = 500


def split_shared_lines(store: Store) -> None:
    events, deliveries = store.collections.events, store.collections.deliveries
    is_open = [{"status": {"$ne": Status.DONE}}, {"headOf": PRESENT}]
    query = {"line": PRESENT, "tenant": {"$ne": DEFAULT_TENANT}, "$or": is_open}
    found = deliveries.find(query, ["event", "line"], batch_size=_BATCH)
    while rows := list(islice(found, _BATCH)):
        by_token = {"_id": among(row["event"] for row in rows), "byTenant": True}
        theirs = {id_bytes(event["_id"]) for event in events.find(by_token, ["_id"])}
        if not (moving := [row for row in rows if id_bytes(row["event"]) in theirs]):
            continue
        # One half of a split line has no head. Settling gives it one.
        waiting = {"waitingIn": among({row["line"] for row in moving}), "settleAt": None}
        deliveries.update_many(waiting, {"$set": {"settleAt": store.clock.now()}})
        moves = [({"_id": row["_id"]}, _to_own_line(row["line"])) for row in moving]
        update_each(deliveries, moves)


def _to_own_line(line: str) -> list[Document]:
    endpoint, tenant, key = line.split(":", 2)
    own = {"$literal": f"{endpoint}:{tenant}:{CUSTOMER_PREFIX}{key.removeprefix(CUSTOMER_PREFIX)}"}
    fields = ("line", "waitingIn", "headOf")
    return [{"$set": {name: {"$cond": [f"${name}", own, "$$REMOVE"]} for name in fields}}]
