"""What only `outbox doctor` asks. It writes nothing."""

from collections.abc import Iterator
from datetime import datetime

from outbox.model.endpoint import Endpoint
from outbox.store.catalog.endpoints import to_endpoint
from outbox.store.collections import Collections, Document


class Diagnostics:
    def __init__(self, collections: Collections) -> None:
        self._collections = collections

    def hello(self) -> Document:
        return self._collections.db.command("hello")

    def format_version(self) -> object:
        """The version is None if neither `outbox init` nor a worker has run on this database."""
        return (self._collections.meta.find_one({"_id": "format"}) or {}).get("version")

    def live_environments(self, now: datetime) -> set[str]:
        return set(self._collections.workers.distinct("environment", {"expiresAt": {"$gt": now}}))

    def endpoints(self) -> Iterator[Endpoint]:
        return map(to_endpoint, self._collections.endpoints.find({}, {"target": 0}))
