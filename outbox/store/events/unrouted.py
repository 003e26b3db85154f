"""The events that matched no binding."""

from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.store.collections import PRESENT, Collections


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
