import itertools
from datetime import timedelta

import pytest

from outbox.store.catalog.endpoints import new_endpoint_id
from outbox.store.monitoring.workers import WorkerRow
from tests.cli.conftest import outbox  # noqa: F401


class Seeder:
    """Writes documents in the stored format, as a running outbox would have left them."""

    def __init__(self, store):
        self.collections = store.collections
        self.now = store.clock.now()
        self.numbers = itertools.count()

    def endpoint(self, name, tenant="default", **fields):
        document = {"_id": new_endpoint_id(), "tenant": tenant, "name": name, "kind": "webhook"}
        document |= {"maxConcurrency": 5, "state": "active", "revision": 1} | fields
        return self.collections.endpoints.insert_one(document).inserted_id

    def deliveries(self, endpoint, place, count=1, age=0):
        due = self.now - timedelta(seconds=age)
        fields = {
            "ready": {"status": "PENDING", "lane": f"{endpoint}:default"},
            "later": {"status": "PENDING", "lane": f"{endpoint}:default"},
            "waiting": {"status": "PENDING", "waitingIn": f"{endpoint}:t:key"},
            "claimed": {"status": "CLAIMED", "claimExpiresAt": due},
            "failed": {"status": "FAILED", "tenant": "default"},
            "done": {"status": "DONE"},
        }[place]
        self.collections.deliveries.insert_many(
            {"_id": f"{next(self.numbers):040}-{endpoint}", "endpoint": endpoint, "dueAt": due}
            | fields
            for _ in range(count)
        )

    def events(self, count=1, **fields):
        if fields.get("status") in ("DONE", "FAILED", "UNROUTED"):
            fields["outbox"] = {"tenant": fields.get("tenant", "default"), "receivedAt": self.now}
        self.collections.events.insert_many({"routingKey": "k"} | fields for _ in range(count))


@pytest.fixture
def seed(store):
    return Seeder(store)


@pytest.fixture
def heartbeat(store, settings):
    def beat(environment="default", broker=None, handlers=(), name=None, age=0, **fields):
        now = store.clock.now()
        workers = type(store.workers)(store.collections, environment)
        row = WorkerRow(
            name=name or f"w@{environment}",
            slots=10,
            handlers=frozenset(handlers),
            broker=broker or settings.broker_url.get_secret_value(),
            seen_at=now - timedelta(seconds=age),
            **fields,
        )
        workers.heartbeat(row, row.seen_at + timedelta(seconds=1 if age else 3600))
        for pulse in ("tick", "poll", "recover"):
            workers.note_pulse(pulse, "w", now + timedelta(hours=1))

    return beat
