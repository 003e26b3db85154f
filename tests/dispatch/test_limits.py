"""Caps, fair turns and capacity."""

import math
import threading
from collections import Counter

import pytest
from celery import Celery

from outbox import NewEvent
from outbox.dispatch.commands import Surveyed, Waiting
from outbox.dispatch.partitions import Partition
from outbox.dispatch.room import Room
from outbox.model.hints import Ended
from outbox.model.tasks import TASKS_HANDLER
from outbox.store.monitoring.workers import Capacity
from tests.support.dispatching import count, start_claims
from tests.support.waiting import wait_for


def publish(outbox, key, number):
    outbox.publish_many(NewEvent(key, event_id=f"{key}-{n}") for n in range(number))


def claimed_by_key(leader):
    return Counter(claim.event_id.partition("-")[0] for claim in leader.publisher.sent)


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


@pytest.mark.parametrize(("ended", "waits"), [(4, True), (5, False)])
def test_a_full_endpoint_gets_more_once_half_its_cap_is_free_or_a_moment_has_passed(
    store, settings, add_endpoint, ended, waits
):
    [endpoint] = store.endpoints.load([add_endpoint(max_concurrency=10).id]).values()
    room = Room(settings, Partition(), burst=0)
    room.recount(Surveyed(Capacity(100), [], {}, {}), began=1)
    for id_ in "0123456789":
        assert room.take(endpoint, ("default", "lane"), Waiting(id_, id_, 0, 0), now=1)
        room.written(id_, "token", now=1)
    assert room.opens_at(endpoint, now=1) == math.inf
    for id_ in "0123456789"[:ended]:
        room.ended(Ended(id_, "token"))
    assert (room.opens_at(endpoint, now=2) > 2) is waits
    assert room.opens_at(endpoint, now=2.1) <= 2.1


def test_a_task_has_one_rate_over_two_queues(store, outbox, leader):
    leader.capacity = Capacity(100, handlers=frozenset({TASKS_HANDLER}))
    limits = {"rated": {"maxConcurrency": 10, "rateLimit": 0.001}}
    store.tasks.declare_limits(limits, "first", store.clock.now())
    with Celery(broker="memory://", set_as_current=False) as app:
        names = {
            outbox.enqueue(app.signature(name, queue=queue)): name
            for name in ("rated", "free")
            for queue in ("first", "second")
        }
    assert Counter(names[id_] for id_ in leader.run().published) == {"rated": 1, "free": 2}


def test_nothing_is_claimed_while_no_worker_lives(db, outbox, leader, add_endpoint):
    add_endpoint()
    leader.capacity = Capacity()
    publish(outbox, "a", 5)
    assert len(leader.run().claims) == 0
    assert count(db.outbox_deliveries, "PENDING") == 5


def test_endpoints_take_turns_at_scarce_slots(db, outbox, leader, add_endpoint):
    leader.capacity = Capacity()
    for key, backlog in {"a": 300, "b": 5, "c": 300}.items():
        add_endpoint(key, [key])
        publish(outbox, key, backlog)
    leader.run()
    leader.capacity = Capacity(13)  # One slot stays in reserve.
    leader.run()
    assert claimed_by_key(leader) == {"a": 4, "b": 4, "c": 4}


def test_a_dead_workers_claims_take_no_slot_from_the_living(store, outbox, leader, add_endpoint):
    add_endpoint()
    leader.capacity = Capacity(2, frozenset({"living"}))
    publish(outbox, "a", 10)
    leader.run()
    for claim, worker in zip(leader.publisher.sent, ("dead", "living"), strict=True):
        start_claims(store, leader.settings, [claim], worker, worker)
    assert len(leader.run().claims) == 1
