"""How deliveries end, what is recorded, and how the event's status follows."""

from datetime import UTC, datetime, timedelta

import pytest

from outbox.delivery.decide import decide
from outbox.model.delivery import Run
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from tests.support.dispatching import ago, attempts, count, delivery, event, in_turn


def test_every_attempt_is_recorded(db, outbox, drain, receiver, add_endpoint):
    add_endpoint()
    receiver.respond = in_turn((503, {}, b"busy"), 500, (201, {}, b"thanks"))
    outbox.publish("a", event_id="e")
    drain(finish=True)
    recorded = [(a["outcome"], a["statusCode"], a.get("response")) for a in attempts(db)]
    assert recorded == [
        ("failed", 503, "busy"),
        ("failed", 500, None),
        ("succeeded", 201, "thanks"),
    ]
    done = delivery(db, "e")
    assert (done["status"], done["attempts"], done["failures"]) == ("DONE", 3, 2)
    assert event(db, "e")["status"] == "DONE"
    assert "lastError" not in event(db, "e")


def test_a_failure_waits_for_its_backoff(db, outbox, drain, receiver, add_endpoint):
    add_endpoint()
    receiver.respond = lambda request: 500
    outbox.publish("a", event_id="e")
    assert drain().failed == (("e", "HTTP 500"),)
    assert drain().failed == ()
    waiting = delivery(db, "e")
    assert waiting["status"] == "PENDING"
    assert waiting["dueAt"] - waiting["createdAt"] > timedelta(seconds=400)
    assert event(db, "e")["status"] == "ROUTED"


def test_an_event_fails_once_all_its_deliveries_have_ended(
    db, outbox, drain, receiver, add_endpoint
):
    add_endpoint("good")
    add_endpoint("bad")
    receiver.respond = lambda request: 500 if request.path == "/bad" else 200
    outbox.publish("a", event_id="e")
    drain(finish=True, max_attempts=3)
    assert sorted(request.path for request in receiver.requests) == ["/bad"] * 3 + ["/good"]
    failed = event(db, "e")
    assert (failed["status"], failed["lastError"]) == (
        "FAILED",
        "1 of 2 deliveries failed: HTTP 500",
    )


def test_an_unrouted_event_can_be_replayed(db, admin, outbox, drain, add_endpoint):
    outbox.publish("a", event_id="e")
    drain()
    assert event(db, "e")["status"] == "UNROUTED"
    add_endpoint()
    admin.events.replay("e")
    assert drain().succeeded == ("e",)
    assert event(db, "e")["status"] == "DONE"


@pytest.mark.parametrize("paused", [False, True])
def test_an_expired_event_fails_unsent(db, admin, drain, receiver, add_endpoint, paused):
    add_endpoint()
    if paused:
        admin.endpoints.pause("hook")
    db.outbox_events.insert_one({"eventId": "e", "routingKey": "a", "expiresAt": ago(1)})
    drain()
    assert receiver.requests == []
    assert event(db, "e")["status"] == "FAILED"
    assert event(db, "e")["lastError"].startswith("expired")


def test_a_replay_reopens_the_event(db, admin, outbox, drain, receiver, add_endpoint):
    add_endpoint()
    receiver.respond = in_turn(500, 200)
    outbox.publish("a", event_id="e")
    drain(max_attempts=1)
    admin.deliveries.replay(delivery(db, "e")["_id"])
    assert event(db, "e")["status"] == "ROUTED"
    drain()
    assert event(db, "e")["status"] == "DONE"
    assert [attempt["outcome"] for attempt in attempts(db)] == ["failed", "succeeded"]


def test_setting_a_finished_event_to_pending_sends_nothing(
    db, outbox, drain, receiver, add_endpoint
):
    add_endpoint()
    outbox.publish("a", event_id="e")
    drain()
    db.outbox_events.update_one({}, {"$set": {"status": "PENDING"}})
    drain()
    assert (len(receiver.requests), event(db, "e")["status"]) == (1, "DONE")


def test_deleting_an_endpoint_ends_its_deliveries_once(
    db, admin, outbox, drain, receiver, add_endpoint
):
    add_endpoint()
    admin.endpoints.pause("hook")
    for number in range(3):
        outbox.publish("a", ordering_key="k" if number else None)
    drain()
    admin.endpoints.delete("hook")
    drain()
    ended = list(db.outbox_deliveries.find())
    assert [(d["status"], d["lastError"]) for d in ended] == [
        ("FAILED", "the endpoint was deleted")
    ] * 3
    drain()
    assert list(db.outbox_deliveries.find()) == ended
    assert (count(db.outbox_events, "FAILED"), receiver.requests) == (3, [])


def test_a_secret_that_cannot_be_opened_costs_no_attempt(db, outbox, drain, add_endpoint):
    add_endpoint()
    outbox.publish("a", event_id="e")
    assert len(drain(secret_key="another key, of the right length too", max_attempts=1).failed) == 1
    held = delivery(db, "e")
    assert (held["status"], held.get("failures", 0)) == ("PENDING", 0)
    assert "OUTBOX_SECRET_KEY" in held["lastError"]


def test_an_exhausted_delivery_is_announced_and_that_cannot_loop(
    db, outbox, drain, receiver, add_endpoint
):
    add_endpoint()
    add_endpoint("alerts", source="outbox.system")
    receiver.respond = lambda request: 500
    outbox.publish("order.paid", event_id="e")
    drain(max_attempts=1)
    assert [request.path for request in receiver.requests] == ["/hook", "/alerts"]
    notice = receiver.requests[1].json()
    assert (notice["type"], notice["eventId"]) == ("outbox.delivery.failed", "e")
    assert (notice["endpoint"], notice["reason"]) == ("hook", "exhausted")
    assert db.outbox_events.count_documents({}) == count(db.outbox_events, "FAILED") == 2


def test_a_test_event_reaches_one_endpoint_whatever_the_bindings(
    admin, drain, receiver, add_endpoint
):
    add_endpoint("tested", keys=[])
    add_endpoint("alerts", source="outbox.system")
    admin.endpoints.send_test("tested")
    drain()
    assert [request.path for request in receiver.requests] == ["/tested"]


def test_default_retries_double_with_jitter_and_span_about_three_days():
    def wait_after(failures):
        now = datetime.now(UTC)
        run = Run("r", "t", "d", 1, "e", "default", failures + 1, failures, 0, now, now, None)
        return decide(run, Reply(Outcome.FAILED, "HTTP 500"), Settings()).wait

    waits = [wait_after(failures) for failures in range(20)]
    assert all(4 * 2**n <= waits[n] <= 5 * 2**n for n in range(13))
    assert waits[-1] == 0  # the twentieth failure is the last
    assert 2.5 < sum(waits) / 86400 < 3.5
    assert len({wait_after(3) for _ in range(10)}) > 1


@pytest.mark.parametrize(
    ("endpoints", "answer", "status"), [(1, 200, "DONE"), (2, 200, "DONE"), (1, 500, "FAILED")]
)
def test_an_event_whose_end_a_validator_refuses_waits_alone_and_is_named(
    db, outbox, drain, receiver, add_endpoint, caplog, monkeypatch, endpoints, answer, status
):
    for number in range(endpoints):
        add_endpoint(f"hook-{number}")
    receiver.respond = lambda request: answer
    for number in range(5):
        outbox.publish("a", event_id=f"e{number}")
    db.command(
        "collMod", "outbox_events", validator={"$nor": [{"eventId": "e2", "status": status}]}
    )
    drain(max_attempts=1)
    assert count(db.outbox_deliveries, status) == 5 * endpoints
    waiting = {"routingKey": "a", "status": {"$ne": status}}
    assert db.outbox_events.distinct("eventId", waiting) == ["e2"]
    assert {line.eventId for line in caplog.records if "validator" in line.getMessage()} == {"e2"}

    db.command("collMod", "outbox_events", validator={})
    monkeypatch.setattr("outbox.store.events.locks._RETRY_REFUSED_AFTER_SECONDS", 0)
    drain(finish=True)
    assert count(db.outbox_events, status) == 5
    assert len(receiver.requests) == 5 * endpoints
