"""MongoDB's calls and writes for each event. Unlike a time, these do not depend on the machine."""

from collections import Counter
from contextlib import contextmanager

import pytest

from outbox import NewEvent
from outbox.delivery.recording import report
from outbox.dispatch.partitions import Partition
from outbox.model.hints import Hints
from outbox.store.events.candidates import Search, Skip
from outbox.store.indexes import INDEXES
from tests.invariants.poller import Poller
from tests.support.dispatching import count


@pytest.fixture
def rig(make_rig, monkeypatch):
    # A slow machine must not make a write give way, or a success look for failures to clear.
    monkeypatch.setattr("outbox.store.events.locks._PATIENCE_SECONDS", 60)
    monkeypatch.setattr("outbox.delivery.health._JUST_READ_SECONDS", 600)
    rig = make_rig(poll_interval=1)
    rig.clock.step /= 1000
    return rig


@contextmanager
def counting(rig):
    """Count what MongoDB's profiler sees."""
    db, costs = rig.events.database, Counter()
    db.create_collection("system.profile", capped=True, size=50_000_000)
    db.command("profile", 2)
    yield costs
    db.command("profile", 0)
    for operation in db.system.profile.find({"ns": {"$regex": r"\.outbox_"}}):
        costs["operations"] += 1
        costs["writes"] += operation.get("ninserted", 0) + operation.get("nModified", 0)
        costs["keys"] += operation.get("keysInserted", 0) + operation.get("keysDeleted", 0)


def work(rig, poller):
    """Be a worker whose every request succeeds at once, until the poller sends no more."""
    poller.work()
    while jobs := rig.start(claims := rig.broker.take()):
        poller.dispatcher.tell(Hints(started=[claim.delivery_id for claim in claims]))
        while ended := jobs:
            jobs = rig.finish(ended, start_next=True)
            poller.dispatcher.tell(Hints.of(map(report, ended)))
        rig.advance(0.1)
        poller.work()


def test_events_and_deliveries_have_few_indexes():
    assert len(INDEXES["events"]) + len(INDEXES["deliveries"]) <= 18


def test_a_lone_event(rig, outbox):
    rig.add_endpoint("all")
    outbox.publish("a")
    work(rig, poller := Poller(rig, Partition()))
    outbox.publish("a")
    [announced] = rig.store.event_queries.pending(Search(None, [], (), 9), Skip([], [])).events

    with counting(rig) as costs:
        poller.dispatcher.tell(announced)
        work(rig, poller)

    assert count(rig.events, "DONE") == 2
    assert (costs["writes"], costs["operations"] <= 11) == (6, True), costs


@pytest.mark.parametrize("endpoints", [1, 10])
def test_a_backlog_to_healthy_endpoints(rig, outbox, endpoints):
    for number in range(endpoints):
        rig.add_endpoint(f"hook{number}", str(number))

    with counting(rig) as costs:
        outbox.publish_many(NewEvent(str(n % endpoints)) for n in range(1000))
        work(rig, Poller(rig, Partition()))

    assert count(rig.events, "DONE") == count(rig.deliveries, "DONE") == 1000
    assert 7000 <= costs["writes"] <= 7200
    assert costs["keys"] <= 17_000
    assert costs["operations"] <= 300


def test_one_ordering_key(rig, outbox):
    rig.add_endpoint("all")
    outbox.publish_many(NewEvent("a", ordering_key="k") for _ in range(100))

    with counting(rig) as costs:
        work(rig, Poller(rig, Partition()))

    assert count(rig.events, "DONE") == 100
    assert costs["writes"] <= 9 * 100 + 3
    assert costs["operations"] <= 5 * 100 + 45
