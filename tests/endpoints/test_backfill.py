import random
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from outbox import InvalidInput
from outbox.dispatch import backfill as backfilling
from outbox.model.delivery import new_token
from outbox.model.names import Status
from outbox.store.clock import ServerClock
from outbox.store.events.states import EventClaim
from outbox.store.shards import EventRef
from tests.support.dispatching import ago
from tests.support.waiting import wait_for


@pytest.fixture
def advance(store, settings):
    return lambda: backfilling.advance_backfills(store, settings, store.clock.now())


def test_a_new_endpoint_gets_what_it_matches_once_and_in_key_order(
    admin, add_endpoint, db, drain, receiver, advance, monkeypatch
):
    monkeypatch.setattr(backfilling, "WINDOW", 4)
    monkeypatch.setattr(backfilling, "_TURN_SECONDS", 0)
    add_endpoint("first", keys=["order.paid"])
    ids = random.Random(1).sample(range(1000), 18)
    for number, id_ in enumerate(ids):
        key = ["order.paid", "order.unrouted", "user.new"][number % 3]
        event = {"_id": id_, "routingKey": key, "payload": {"n": number}, "seq": number}
        db.outbox_events.insert_one(event | {"orderingKey": "one", "status": "PENDING"})
        if number % 6 == 5:
            drain()
    admin.for_tenant("acme").events.publish("order.paid", {"n": 100})
    admin.events.publish("order.paid", {"n": 101}, event_id="erased")
    db.outbox_events.insert_one({"routingKey": "order.paid", "headers": 7, "status": "PENDING"})
    drain()
    admin.events.erase_payload("erased")
    add_endpoint("late", keys=["order.*"], filter={"n": {"$ne": 3}})
    assert admin.endpoints.backfill("late").running
    assert advance()
    assert (
        admin.endpoints.backfill("late").examined
        == admin.endpoints.get("late").backfill.examined
        > 0
    )
    created = []
    for _ in range(2):
        while advance():
            pass
        drain()
        done = admin.endpoints.get("late").backfill
        created.append((done.running, done.examined, done.created))
        admin.endpoints.backfill("late")
    wanted = [number for number in range(18) if number % 3 != 2 and number != 3]
    assert [one.json()["n"] for one in receiver.requests if one.path == "/late"] == wanted
    assert created == [(False, 21, len(wanted)), (False, 21, 0)]  # One is a failure's notice.
    assert sum(one.path == "/first" for one in receiver.requests) == 7
    assert {one.status for one in admin.events.list(routing_key="order.unrouted")} == {"DONE"}


def test_an_event_that_was_first_claimed_out_of_turn_keeps_its_place_across_windows(
    admin, add_endpoint, db, store, drain, receiver, advance, monkeypatch
):
    monkeypatch.setattr(backfilling, "WINDOW", 1)
    for number in range(3):
        event = {"_id": number, "routingKey": "a", "payload": {"n": number}, "seq": number}
        db.outbox_events.insert_one(event | {"orderingKey": "one", "status": "PENDING"})
    last, claim = [EventRef(2, "default")], EventClaim(new_token(ago(9)), ago(9), ago(0))
    store.events.claim_if_pending(last, claim)
    store.events.end_if_claimed(last, claim, Status.PENDING)
    drain()
    add_endpoint("late", keys=["a"])

    admin.endpoints.backfill("late")
    drain()

    assert [request.json()["n"] for request in receiver.requests] == [0, 1, 2]


def test_it_covers_the_latest_event_though_the_callers_reading_of_the_clock_lags(
    admin, add_endpoint, drain, advance, monkeypatch
):
    admin.events.publish("order.paid")
    drain()
    add_endpoint("late", keys=["#"])
    with monkeypatch.context() as lagging:
        lagging.setattr(ServerClock, "estimate", lambda clock: ago(60))
        admin.endpoints.backfill("late")
    while advance():
        pass
    assert admin.endpoints.get("late").backfill.created == 1


def test_it_keeps_to_its_period_and_to_the_endpoints_pace(
    admin, db, drain, receiver, advance, monkeypatch
):
    monkeypatch.setattr(backfilling, "WINDOW", 1)
    monkeypatch.setattr(backfilling, "MAX_BACKLOG", 2)
    for day in range(1, 7):
        admin.for_tenant(f"t{day % 2}").events.publish("k", day, event_id=str(day))
    drain()
    start = datetime.now(UTC) - timedelta(days=10)
    for day in range(1, 7):
        received = {"outbox.receivedAt": start + timedelta(days=day)}
        db.outbox_events.update_one({"eventId": str(day)}, {"$set": received})
    every = admin.for_tenant("*").endpoints
    every.add("audit", receiver.url(), keys="#")
    every.pause("audit")
    every.backfill("audit", since=start + timedelta(days=2), until=start + timedelta(days=6))
    while advance():
        pass
    assert (every.get("audit").backfill.running, every.get("audit").backfill.created) == (True, 2)
    every.resume("audit")
    for _ in range(3):
        drain()
        while advance():
            pass
    assert sorted(request.json() for request in receiver.requests) == [2, 3, 4, 5]
    assert not every.get("audit").backfill.running
    for period in ({"since": start, "until": start}, {"since": start.replace(tzinfo=None)}):
        with pytest.raises(InvalidInput, match="since must"):
            every.backfill("audit", **period)


def test_a_real_worker_backfills_filters_and_transforms(
    admin, add_endpoint, drain, receiver, start
):
    for number in range(4):
        admin.events.publish("k", {"n": number}, ordering_key="one")
    drain()
    add_endpoint(filter={"n": {"$in": [1, 3, 5]}}, transform="{{ payload.n | times: 10 }}")
    admin.endpoints.backfill("hook")
    (worker,) = start()
    receiver.wait_for(2)
    for number in (4, 5):
        admin.events.publish("k", {"n": number}, ordering_key="one")
    assert [request.json() for request in receiver.wait_for(3)] == [10, 30, 50]
    children = [
        one
        for one in psutil.Process(worker.pid).children(True)
        if "transforms.template" in str(one.cmdline())
    ]
    assert len(children) == 1
    psutil.Process(children[0].ppid()).kill()
    wait_for(lambda: not children[0].is_running() or children[0].status() == psutil.STATUS_ZOMBIE)


def test_deliveries_that_are_due_later_do_not_hold_up_a_backfill(
    admin, add_endpoint, drain, receiver, monkeypatch
):
    monkeypatch.setattr(backfilling, "MAX_BACKLOG", 2)
    admin.events.publish("a", event_id="old")
    drain()
    add_endpoint()
    for key in (None, None, "k", "k", "k"):
        admin.events.publish("a", ordering_key=key, not_before=timedelta(days=365))
    drain()
    admin.endpoints.backfill("hook")
    drain()
    assert [request.webhook_id for request in receiver.requests] == ["old"]
    assert not admin.endpoints.get("hook").backfill.running
