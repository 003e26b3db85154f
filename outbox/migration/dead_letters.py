"""Marking the failed events of format 1 as dead letters, before retention can remove them."""

from itertools import islice

from pymongo import UpdateOne

from outbox.model.delivery import NOT_DEAD, id_bytes
from outbox.model.names import Status
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import ABSENT, PRESENT
from outbox.store.deliveries.rows import of_events
from outbox.store.events.retention import identity_of
from outbox.store.events.states import ANNOUNCED, DEAD_LETTER

_BATCH = 500


def convert(store: Store, settings: Settings) -> None:
    """No notices follow, since these failures are old."""
    events, deliveries = store.collections.events, store.collections.deliveries
    unmarked = {"status": Status.FAILED, "retainFrom": PRESENT, DEAD_LETTER: ABSENT}
    found = events.find(unmarked, ["outbox", "retainFrom"])
    while batch := list(islice(found, _BATCH)):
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
