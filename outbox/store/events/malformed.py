"""Events that failed before routing, and whose eventId a mended event should get."""

from typing import Any

from outbox.model.names import Status
from outbox.store.collections import ABSENT, BY_ID, Collections, among


class MalformedEvents:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events
        self._deliveries = collections.deliveries

    def delete_if_undelivered(self, document_id: Any) -> bool:
        """Delete a FAILED event that has no delivery. An erased event stays, for its id's sake."""
        if self._deliveries.find_one({"event": among([document_id])}, {"_id": 1}):
            return False
        query = {"_id": among([document_id]), "status": Status.FAILED, "payloadErasedAt": ABSENT}
        return self._events.delete_one(query, hint=BY_ID).deleted_count == 1
