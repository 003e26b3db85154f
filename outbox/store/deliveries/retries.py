"""Cutting the waits between attempts short, for `outbox.testing`."""

from datetime import datetime

from outbox.model.names import Status
from outbox.store.collections import PRESENT, Collections


def make_retries_due(collections: Collections, now: datetime) -> None:
    """A delivery that waits for its `notBefore` has had no attempt, and goes on waiting."""
    retries = {"status": Status.PENDING, "lane": PRESENT, "attempts": {"$gt": 0}}
    collections.deliveries.update_many(retries, {"$min": {"dueAt": now}})
    for name in ("holdUntil", "probeAt"):
        collections.endpoints.update_many({name: {"$gt": now}}, {"$set": {name: now}})
