"""Giving each waiting delivery of format 1 its lane, in place of `readyFor` and `wakeAt`."""

from outbox.model.names import Status
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import PRESENT
from outbox.store.deliveries.rows import OWN_LANE


def convert(store: Store, settings: Settings) -> None:
    """`dueAt` says already when each is due, and its place in the queue."""
    old = {"status": Status.PENDING, "$or": [{"readyFor": PRESENT}, {"wakeAt": PRESENT}]}
    update = {"lane": OWN_LANE, "readyFor": "$$REMOVE", "wakeAt": "$$REMOVE"}
    store.collections.deliveries.update_many(old, [{"$set": update}])
