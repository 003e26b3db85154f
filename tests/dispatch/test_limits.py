"""Caps, fair turns and capacity."""

import threading
from collections import Counter

import pytest
from outbox.dispatch.context import Context
from outbox.dispatch.dispatch import dispatch

from outbox import NewEvent
from outbox.store.monitoring.workers import Capacity
from tests.support.dispatching import count, start_claims
from tests.support.waiting import wait_for


def publish(outbox, key, number):
    outbox.publish_many(NewEvent(key, event_id=f"{key}-{n}") for n in range(number))


def claimed_by_key(leader):
    return Counter(claim.event_id.partition("-")[0] for claim in leader.outlet.sent)


def test_a_hanging_endpoint_keeps_its_cap_and_delays_no_other(
    db, outbox, receiver, add_endpoint, start
):
    add_endpoint("hangs", ["slow"])
    add_endpoint("healthy", ["quick"])
    release = threading.Event()
    receiver.respond = lambda request: (request.path == "/healthy" or release.wait(200)) and 200
    start(workers=2, OUTBOX_REQUEST_TIMEOUT="200", OUTBOX_CLAIM_TIMEOUT="201")
    try:
        publish(outbox, "slow", 1000)
        publish(outbox, "quick", 50)
        receiver.wait_for(50, path="/healthy")
        assert len(receiver.wait_for(50, path="/hangs")) == 50
    finally:
        release.set()
    wait_for(lambda: count(db.outbox_events, "DONE") == 1050, timeout=120)
    assert (receiver.peak["/hangs"], len(receiver.requests)) == (50, 1050)


def test_a_delivery_is_recorded_while_one_that_started_with_it_hangs(
    db, outbox, receiver, add_endpoint, start
):
    add_endpoint("hangs")
    add_endpoint("healthy")
    release = threading.Event()
    receiver.respond = lambda request: (request.path == "/healthy" or release.wait(200)) and 200
    outbox.publish("a")
    start(OUTBOX_REQUEST_TIMEOUT="200", OUTBOX_CLAIM_TIMEOUT="201")
    try:
        wait_for(lambda: count(db.outbox_deliveries, "DONE") == 1)
        assert count(db.outbox_deliveries, "CLAIMED") == 1
    finally:
        release.set()


def test_one_worker_keeps_a_thousand_requests_in_flight(db, outbox, receiver, add_endpoint, start):
    add_endpoint(max_concurrency=2000)
    release = threading.Event()
    receiver.respond = lambda request: release.wait(200) and 200
    start(
        OUTBOX_WORKER_SLOTS="1111",  # A tenth of the slots stays in reserve for other tenants.
        OUTBOX_REQUEST_TIMEOUT="200",
        OUTBOX_CLAIM_TIMEOUT="201",
        OUTBOX_LEASE_TIME="200",  # A poller that lost its lease would leave events CLAIMED.
    )
    try:
        publish(outbox, "a", 1000)
        publish(outbox, "b", 100)
        receiver.wait_for(1000, timeout=120)
        wait_for(lambda: count(db.outbox_events, "ROUTED") == 1100)
        assert count(db.outbox_deliveries, "CLAIMED") == 1000  # the rest wait in MongoDB
    finally:
        release.set()
    wait_for(lambda: count(db.outbox_events, "DONE") == 1100, timeout=120)
    assert receiver.peak["/hook"] == 1000


def test_claims_stop_at_each_cap(outbox, leader, add_endpoint):
    add_endpoint("a", ["a"], max_concurrency=3)
    add_endpoint("b", ["b"])
    publish(outbox, "a", 10)
    publish(outbox, "b", 200)
    for _ in range(3):
        leader.run()
    assert claimed_by_key(leader) == {"a": 3, "b": 50}


@pytest.mark.parametrize(
    ("seconds", "ended", "claimed"), [(600, 4, 0), (600, 5, 5), (0, 4, 4)], ids=str
)
def test_a_busy_endpoint_gets_more_once_half_its_cap_is_free_or_a_moment_has_passed(
    db, store, settings, outbox, leader, add_endpoint, monkeypatch, seconds, ended, claimed
):
    monkeypatch.setattr("outbox.dispatch.endpoint_turns._GATHER_FOR", seconds)
    add_endpoint(max_concurrency=10)
    leader.state.budget.capacity = Capacity()
    publish(outbox, "a", 30)
    leader.run()
    leader.state.budget.capacity = Capacity(1000)
    context = Context(store, leader.outlet, store.clock, settings, leader.state, is_shared=True)
    assert dispatch(context).claimed == 10
    ids = [claim.delivery_id for claim in leader.outlet.sent[:ended]]
    db.outbox_deliveries.delete_many({"_id": {"$in": ids}})
    assert dispatch(context).claimed == claimed


def test_nothing_is_claimed_while_no_worker_lives(db, outbox, leader, add_endpoint):
    add_endpoint()
    leader.state.budget.capacity = Capacity()
    publish(outbox, "a", 5)
    assert leader.run().claimed == 0
    assert count(db.outbox_deliveries, "PENDING") == 5


def test_endpoints_take_turns_at_scarce_slots(db, outbox, leader, add_endpoint):
    leader.state.budget.capacity = Capacity()
    for key, backlog in {"a": 300, "b": 5, "c": 300}.items():
        add_endpoint(key, [key])
        publish(outbox, key, backlog)
    while leader.run().events:
        pass
    leader.state.budget.capacity = Capacity(2)
    for _ in range(6):
        assert leader.run().claimed == 2
        db.outbox_deliveries.delete_many({"status": "CLAIMED"})
    assert claimed_by_key(leader) == {"a": 4, "b": 4, "c": 4}


def test_a_dead_workers_claims_take_no_slot_from_the_living(store, outbox, leader, add_endpoint):
    add_endpoint()
    leader.state.budget.capacity = Capacity(2, frozenset({"living"}))
    publish(outbox, "a", 10)
    leader.run()
    for claim, worker in zip(leader.outlet.sent, ("dead", "living"), strict=True):
        start_claims(store, leader.settings, [claim], worker, worker)
    assert leader.run().claimed == 1
