"""What the engine tells its observer."""

import queue

import pytest

from outbox.delivery.engine import Engine
from tests.support.dispatching import Leader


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


@pytest.fixture
def worker(store, settings):
    worker = Worker(store, settings)
    yield worker
    worker.engine.stop(0)


def claim_all(store, settings):
    leader = Leader(store, settings)
    leader.run()
    return leader.outlet.sent


def test_only_the_first_message_of_a_claim_starts_it(store, settings, outbox, add_endpoint, worker):
    add_endpoint()
    for _ in range(3):
        outbox.publish("a")
    claims = claim_all(store, settings)
    worker.submit(claims)
    assert [report.succeeded for report in worker.reports(3)] == [True] * 3
    worker.submit(claims)
    assert [report.succeeded for report in worker.reports(3)] == [None] * 3
    assert worker.batches == [claims]
