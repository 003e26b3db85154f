"""The ids that a receiver's inbox has taken. The calls suit both of PyMongo's clients."""

from typing import Any

from pymongo import WriteConcern
from pymongo.read_concern import ReadConcern
from pymongo.read_preferences import ReadPreference

TRANSACTION: dict[str, Any] = {
    "read_concern": ReadConcern("snapshot"),
    "write_concern": WriteConcern("majority"),
    "read_preference": ReadPreference.PRIMARY,
}


class InboxIds:
    def __init__(self, collection: Any, inbox: str, retention_seconds: float) -> None:
        self._collection = collection.with_options(write_concern=WriteConcern("majority"))
        self._inbox = inbox
        self._retention_ms = round(retention_seconds * 1000)

    def create_index(self) -> Any:
        return self._collection.create_index("expiresAt", expireAfterSeconds=0)

    def record(self, webhook_id: str, session: Any) -> Any:
        """The result has an `upserted_id` only if the id is new.

        A repeat writes too, so its commit waits until the first one's can no longer roll back.
        """
        fields = {
            "receivedAt": {"$ifNull": ["$receivedAt", "$$NOW"]},
            "expiresAt": {"$add": ["$$NOW", self._retention_ms]},
        }
        key = {"inbox": self._inbox, "webhookId": webhook_id}
        return self._collection.update_one(
            {"_id": key}, [{"$set": fields}], upsert=True, session=session
        )
