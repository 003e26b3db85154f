"""The operations that only `outbox.testing` uses."""

from datetime import datetime

from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.store.collections import PRESENT, Collections


def make_retries_due(collections: Collections, now: datetime) -> None:
    """A delivery that waits for its `notBefore` has had no attempt, and goes on waiting."""
    retries = {"status": Status.PENDING, "lane": PRESENT, "attempts": {"$gt": 0}}
    collections.deliveries.update_many(retries, {"$min": {"dueAt": now}})
    for name in ("holdUntil", "probeAt"):
        collections.endpoints.update_many({name: {"$gt": now}}, {"$set": {name: now}})


def latest_unrouted(collections: Collections, limit: int) -> list[tuple[str, str]]:
    """Return the tenant and eventId of the newest, oldest first, less notices and filtered ones."""
    found = collections.events.find(
        {"status": Status.UNROUTED, "outbox.receivedAt": PRESENT},
        ["outbox.eventId", "outbox.tenant", "exchange", "filteredBy"],
        sort=[("outbox.receivedAt", -1), ("_id", -1)],
        limit=limit,
    )
    return [
        (row["outbox"]["tenant"], row["outbox"]["eventId"])
        for row in reversed(list(found))
        if row.get("exchange") != SYSTEM_EXCHANGE and not row.get("filteredBy")
    ]
