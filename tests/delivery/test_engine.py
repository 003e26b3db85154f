"""What the engine tells its observer, and what it does between a claim and its start."""

import asyncio
import queue
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from outbox.delivery.engine import Engine
from outbox.endpoints.transforms.renderers import Renderers
from tests.support.dispatching import Leader, attempts, delivery
from tests.support.waiting import wait_for


class Worker:
    """An engine that is handed its claims directly, and keeps what its observer hears."""

    def __init__(self, store, settings):
        self.batches = []
        self._reports = queue.SimpleQueue()
        self.engine = Engine(store, settings, "worker", {}, self)

    def submit(self, claims):
        for claim in claims:
            self.engine.submit(claim)
        self.engine.wake()

    def reports(self, count):
        return [self._reports.get(timeout=60) for _ in range(count)]

    def received(self, claim):
        pass

    def started(self, claims):
        self.batches.append(list(claims))

    def finished(self, reports):
        for report in reports:
            self._reports.put(report)

    def stop(self):
        if engine := vars(self).pop("engine", None):
            engine.stop(0)


@pytest.fixture
def new_worker(store, settings):
    workers = []

    def make(**overrides):
        workers.append(Worker(store, settings.changed(**overrides)))
        return workers[-1]

    yield make
    for worker in workers:
        worker.stop()


@pytest.fixture
def stall(monkeypatch):
    """The template "slow" holds its child, and sets `began`, until the test sets `over`."""
    began, over, take_turn = threading.Event(), threading.Event(), Renderers._take_turn

    async def stalled(self, jobs):
        while jobs[0].arguments[0] == "slow" and not over.is_set():
            began.set()
            await asyncio.sleep(0.01)
        return await take_turn(self, jobs)

    monkeypatch.setattr(Renderers, "_take_turn", stalled)
    return SimpleNamespace(began=began, over=over)


def claim_all(store, settings):
    leader = Leader(store, settings)
    leader.run()
    return leader.publisher.sent


def test_only_the_first_message_of_a_claim_starts_it(
    store, settings, outbox, add_endpoint, new_worker
):
    worker = new_worker()
    add_endpoint()
    for _ in range(3):
        outbox.publish("a")
    claims = claim_all(store, settings)
    worker.submit(claims)
    assert [report.succeeded for report in worker.reports(3)] == [True] * 3
    worker.submit(claims)
    assert [report.succeeded for report in worker.reports(3)] == [None] * 3
    assert worker.batches == [claims]


CHANGES = {
    "pause": lambda admin, url: admin.endpoints.pause("hook"),
    "delete": lambda admin, url: admin.endpoints.delete("hook"),
    "erase": lambda admin, url: admin.events.erase_payload("e"),
    "cancel": lambda admin, url: admin.deliveries.cancel(next(iter(admin.deliveries.list())).id),
    "new template": lambda admin, url: admin.endpoints.update("hook", transform="new"),
    "move": lambda admin, url: admin.endpoints.update("hook", url=url),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_holds_for_a_delivery_that_waits_for_its_transform(
    db, store, settings, admin, outbox, receiver, add_endpoint, new_worker, stall, change
):
    add_endpoint(transform="slow")
    outbox.publish("a", {"card": 1}, event_id="e")
    worker = new_worker()
    worker.submit(claim_all(store, settings))
    assert stall.began.wait(60)
    assert worker.batches == []
    CHANGES[change](admin, receiver.url("/moved"))
    stall.over.set()
    worker.reports(1)
    sent = [(request.path, request.body) for request in receiver.requests]
    assert sent == ([("/moved", b"slow")] if change == "move" else [])
    assert len(attempts(db)) == len(sent)


def test_a_delivery_expires_while_it_waits_for_its_transform(
    db, store, settings, outbox, receiver, add_endpoint, new_worker, stall, monkeypatch
):
    add_endpoint(transform="slow")
    expiry = datetime.now(UTC) + timedelta(hours=1)
    outbox.publish("a", event_id="e", expires_at=expiry)
    worker = new_worker()
    worker.submit(claim_all(store, settings))
    assert stall.began.wait(60)
    monkeypatch.setattr(store.clock, "now", lambda: expiry)
    stall.over.set()
    worker.reports(1)
    assert (delivery(db, "e")["reason"], receiver.requests) == ("expired", [])


def test_a_slow_template_keeps_its_claim_lets_its_tenant_go_on_and_is_handed_back_at_a_stop(
    db, store, settings, outbox, receiver, add_endpoint, new_worker, stall
):
    add_endpoint("slow", keys=["slow"], transform="slow")
    add_endpoint("quick", keys=["quick"], transform="quick")
    worker = new_worker(claim_timeout=6, request_timeout=5)
    outbox.publish("slow", event_id="slow")
    worker.submit(claim_all(store, settings.changed(claim_timeout=6, request_timeout=5)))
    assert stall.began.wait(60)
    first_expiry = delivery(db, "slow")["claimExpiresAt"]
    outbox.publish("quick")
    worker.submit(claim_all(store, settings))
    assert worker.reports(1)[0].succeeded
    wait_for(lambda: delivery(db, "slow")["claimExpiresAt"] > first_expiry)
    worker.stop()
    assert delivery(db, "slow")["status"] == "PENDING"
    assert [request.body for request in receiver.requests] == [b"quick"]


def test_output_counts_in_the_byte_budget_and_leaves_room_for_other_endpoints(
    store, settings, outbox, receiver, add_endpoint, new_worker
):
    size, budget, answer = 250_000, 4 * 1024 * 1024, threading.Event()
    template = "{% for i in (1..2500) %}" + "x" * 100 + "{% endfor %}"
    large = add_endpoint("large", keys=["large"], transform=template, max_concurrency=40)
    add_endpoint("small", keys=["small"], transform="small")
    receiver.respond = lambda request: 200 if request.path == "/small" or answer.wait(60) else 500
    for _ in range(40):
        outbox.publish("large")
    worker = new_worker(worker_bytes=budget)
    worker.submit(claim_all(store, settings))
    wait_for(lambda: not worker.engine._room.may_render(large.id))
    outbox.publish("small")
    worker.submit(claim_all(store, settings))
    assert worker.reports(1)[0].succeeded
    answer.set()
    assert all(report.succeeded for report in worker.reports(40))
    assert receiver.peak["/large"] * size <= budget
