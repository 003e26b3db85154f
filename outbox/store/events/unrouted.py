"""Where the events that matched no binding were addressed to."""

from typing import NamedTuple

from outbox.model.names import DEFAULT_EXCHANGE, SYSTEM_EXCHANGE, Status
from outbox.store.collections import PRESENT, Collections


class Unrouted(NamedTuple):
    event_id: str
    tenant: str
    exchange: str
    routing_key: str


def latest_unrouted(collections: Collections, limit: int) -> list[Unrouted]:
    """Return the newest `limit`, oldest first, less the outbox's notices and filtered events."""
    found = collections.events.find(
        {"status": Status.UNROUTED, "outbox.receivedAt": PRESENT},
        ["outbox.eventId", "outbox.tenant", "exchange", "routingKey", "filteredBy"],
        sort=[("outbox.receivedAt", -1), ("_id", -1)],
        limit=limit,
    )
    return [
        Unrouted(
            row["outbox"]["eventId"],
            row["outbox"]["tenant"],
            row.get("exchange") or DEFAULT_EXCHANGE,
            row["routingKey"],
        )
        for row in reversed(list(found))
        if row.get("exchange") != SYSTEM_EXCHANGE and not row.get("filteredBy")
    ]
