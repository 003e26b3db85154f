"""Retry-After, 410, the circuit breaker and pausing."""

import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from pymongo.errors import AutoReconnect

from outbox.store.deliveries.states import DeliveryStates
from tests.support.dispatching import ago, count, delivery, event
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def _hook(add_endpoint):
    add_endpoint()


def stored_endpoint(db):
    return db.outbox_endpoints.find_one({"name": "hook"})


def publish(outbox, number):
    return [outbox.publish("a") for _ in range(number)]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("value", "seconds"), [("120", 120), ("99999999999", 3600), ("date", 300)])
def test_retry_after_holds_the_whole_endpoint(db, outbox, drain, receiver, status, value, seconds):
    if value == "date":
        value = format_datetime(datetime.now(UTC) + timedelta(seconds=seconds), usegmt=True)
    receiver.respond = lambda request: (status, {"Retry-After": value}, b"")
    outbox.publish("a", event_id="first")
    drain(retry_initial=0.001)
    publish(outbox, 3)
    drain()
    assert len(receiver.requests) == 1
    held = stored_endpoint(db)["holdUntil"] - delivery(db, "first")["createdAt"]
    assert held.total_seconds() == pytest.approx(seconds, abs=30)


@pytest.mark.parametrize("value", ["-1", "inf", "nan", "soon"])
def test_a_junk_retry_after_falls_back_to_the_backoff(db, outbox, drain, receiver, value):
    receiver.respond = lambda request: (429, {"Retry-After": value}, b"")
    outbox.publish("a", event_id="first")
    drain()
    outbox.publish("a")
    drain()
    assert len(receiver.requests) == 2
    waiting = delivery(db, "first")
    assert 480 <= (waiting["dueAt"] - waiting["createdAt"]).total_seconds() <= 660


def test_410_disables_and_holds_until_resumed(db, admin, outbox, drain, receiver, add_endpoint):
    add_endpoint("alerts", source="outbox.system")
    receiver.respond = lambda request: 410 if request.path == "/hook" else 200
    outbox.publish("a", event_id="first")
    drain(max_attempts=1)
    outbox.publish("a", event_id="second")
    drain(max_attempts=1)
    assert stored_endpoint(db)["state"] == "disabled"
    assert [request.path for request in receiver.requests] == ["/hook", "/alerts"]
    assert receiver.requests[1].json()["type"] == "outbox.endpoint.disabled"

    receiver.respond = lambda request: 200
    admin.endpoints.resume("hook")
    assert sorted(drain().succeeded) == ["first", "second"]
    assert event(db, "first")["status"] == "DONE"


def test_an_open_circuit_sends_one_probe_at_a_time(db, outbox, drain, receiver):
    receiver.respond = lambda request: 500
    publish(outbox, 3)
    drain(breaker_threshold=3)
    publish(outbox, 20)
    drain(breaker_threshold=3)
    assert len(receiver.requests) == 3

    db.outbox_endpoints.update_one({}, {"$set": {"probeAt": ago(1)}})
    assert len(drain(breaker_threshold=3).failed) == 1
    assert db.outbox_deliveries.count_documents({"attempts": 0}) == 19

    receiver.respond = lambda request: 200
    db.outbox_endpoints.update_one({}, {"$set": {"probeAt": ago(1)}})
    assert len(drain(breaker_threshold=3).succeeded) == 19
    assert stored_endpoint(db).keys().isdisjoint({"failures", "probeAt", "failingSince"})


def test_events_that_a_receiver_declines_do_not_open_the_circuit(db, outbox, drain, receiver):
    receiver.respond = lambda request: 422
    publish(outbox, 5)
    assert len(drain(breaker_threshold=2).failed) == 5
    assert "probeAt" not in stored_endpoint(db)


def test_long_failure_disables(db, outbox, drain, receiver):
    receiver.respond = lambda request: 500
    publish(outbox, 2)
    drain(breaker_threshold=2)
    assert stored_endpoint(db)["state"] == "active"
    db.outbox_endpoints.update_one(
        {}, {"$set": {"probeAt": ago(1), "failingSince": ago(5 * 86401)}}
    )
    publish(outbox, 1)
    drain(breaker_threshold=2)
    assert stored_endpoint(db)["state"] == "disabled"
    assert count(db.outbox_deliveries, "PENDING") == 3
    assert db.outbox_events.count_documents({"routingKey": "outbox.endpoint.disabled"}) == 1


def test_a_paused_endpoint_holds_its_events_then_gets_them_at_its_pace(
    db, admin, outbox, receiver, start
):
    admin.endpoints.update("hook", rate_limit=50, max_concurrency=5)
    admin.endpoints.pause("hook")
    start(workers=2)
    ids = publish(outbox, 100)
    wait_for(lambda: count(db.outbox_events, "ROUTED") == 100)
    listed = admin.deliveries.list(endpoint="hook", limit=100).items
    assert [item.waiting for item in listed] == ["held"] * 100
    assert receiver.requests == []

    resumed = time.monotonic()
    admin.endpoints.resume("hook")
    wait_for(lambda: count(db.outbox_events, "DONE") == 100)
    assert sorted(request.webhook_id for request in receiver.requests) == sorted(ids)
    assert receiver.peak["/hook"] <= 5
    # A slow machine can only make these later. The first six are the burst of a tenth of a second.
    arrivals = sorted(request.arrived for request in receiver.requests)
    assert all(at - resumed >= (n - 6) / 50 for n, at in enumerate(arrivals))


def test_an_outcome_that_is_stored_on_a_later_try_counts_once(
    db, outbox, drain, receiver, monkeypatch
):
    finish, outages = DeliveryStates.finish_if_running, [AutoReconnect("no primary")] * 2

    def flaky(*arguments):
        if outages:
            raise outages.pop()
        return finish(*arguments)

    monkeypatch.setattr(DeliveryStates, "finish_if_running", flaky)
    receiver.respond = lambda request: 500
    outbox.publish("a", event_id="e")
    drain()
    assert not outages
    assert stored_endpoint(db)["failures"] == delivery(db, "e")["failures"] == 1
