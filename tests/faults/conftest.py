"""Servers that a test may break, and a deployment with one webhook endpoint."""

import pytest
import redis

from outbox import Admin
from outbox.leader import MongoLeases
from outbox.local.servers import Redis
from tests.support.mongo import mongodb
from tests.support.waiting import wait_for


class Site:
    def __init__(self, stack, db, settings, receiver):
        self.stack, self.db, self.settings, self.receiver = stack, db, settings, receiver
        self.published = []

    def start(self, *, workers=1, beat=True, cap=50, **env):
        """`env` holds settings by their short names."""
        self.stack.env |= {f"OUTBOX_{name.upper()}": value for name, value in env.items()}
        started = [self.stack.worker() for _ in range(workers)]
        self.beat = self.stack.beat() if beat else None
        with Admin.connect(self.settings) as admin:
            admin.endpoints.add("shop", self.receiver.url(), keys="#", max_concurrency=cap)
        self.stack.wait_until_ready()
        return started

    def publish(self, count):
        ids = [f"evt_{len(self.published) + n}" for n in range(count)]
        self.db.outbox_events.insert_many({"eventId": id_, "routingKey": "a"} for id_ in ids)
        self.published += ids

    def count(self, **query):
        return self.db.outbox_deliveries.count_documents(query)

    def wait_until_done(self):
        def done():
            return self.db.outbox_events.count_documents({"status": "DONE"})

        total = len(self.published)
        wait_for(lambda: done() == total, 120, lambda: f"{total} events to be DONE ({done()})")
        # A worker finishes an event just before its only delivery.
        wait_for(lambda: not self.count(status="CLAIMED"))

    def assert_each_arrived_once(self):
        """A warm stop first lets any repeat that is under way arrive."""
        self.wait_until_done()
        assert {worker.stop() for worker in self.stack.workers if worker.running} == {0}
        arrived = [request.webhook_id for request in self.receiver.requests]
        assert sorted(arrived) == sorted(self.published)
        assert self.count(failures={"$gt": 0}) == 0

    def lease(self):
        holders = MongoLeases(self.db).snapshot(self.settings.lease_name("poll"))
        return next((holder for holder in holders if not holder.released), None)

    def leader(self):
        pid = int(wait_for(self.lease).node.rpartition(":")[2])
        return next(worker for worker in self.stack.workers if worker.pid == pid)

    def depth(self, task):
        with redis.Redis.from_url(self.stack.env["OUTBOX_BROKER_URL"]) as client:
            return client.llen(self.settings.queue_name(task))


@pytest.fixture
def site(stack, db, settings, receiver):
    return Site(stack, db, settings, receiver)


@pytest.fixture
def own_redis(tmp_path, stack):
    with Redis(tmp_path / "redis") as server:
        stack.env["OUTBOX_BROKER_URL"] = f"{server.url}/0"
        yield server


@pytest.fixture
def own_mongo():
    with mongodb() as server:
        yield server
