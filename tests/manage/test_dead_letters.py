"""Failed events are announced, and stay until somebody replays or discards them."""

import json
from datetime import timedelta

import pytest

from outbox import Conflict, NotFound
from outbox.manage.views import Discarded, Replayed
from outbox.store.events.states import EventStates
from tests.support.dispatching import ago, event


def notices(db):
    found = db.outbox_events.find({"exchange": "outbox.system"})
    return sorted((json.loads(row["payload"]) for row in found), key=lambda one: one["reason"])


def test_every_way_of_failing_gives_a_notice_and_a_log_line(
    db, admin, outbox, drain, receiver, add_endpoint, caplog
):
    add_endpoint("broken", ["a"])
    add_endpoint("deleted", ["b"])
    admin.endpoints.pause("deleted")
    receiver.respond = lambda request: 500
    outbox.publish("a", event_id="5")
    outbox.publish("b", event_id="stranded")
    drain(max_attempts=1)
    admin.endpoints.delete("deleted")
    db.outbox_events.insert_many(
        [
            {"eventId": 5, "routingKey": "a"},
            {"eventId": "late", "routingKey": "a", "expiresAt": ago(1)},
            {"eventId": "no key", "tenant": "acme"},
            {"eventId": "bad tenant", "routingKey": "a", "tenant": "no such name"},
            {"eventId": "bad status", "routingKey": "a", "status": "NEW"},
            {"eventId": "long id", "routingKey": "a", "_id": "x" * 2000},
            {"eventId": "a notice", "exchange": "outbox.system", "payload": '{"reason": "z"}'},
        ]
    )
    drain()
    drain()
    told = {(one["reason"], one["tenant"], one["eventId"]) for one in notices(db)[:-1]}
    assert told == {
        ("exhausted", "default", "5"),
        ("duplicate", "default", "5"),
        ("unsendable", "default", "stranded"),
        ("expired", "default", "late"),
        ("malformed", "acme", "no key"),
        ("malformed", "default", None),
        ("malformed", "default", "bad status"),
        ("malformed", "default", "long id"),
    }
    assert len(notices(db)) == 9
    assert len({one.getMessage() for one in caplog.records if "is FAILED" in one.getMessage()}) == 9


def test_a_crash_before_the_notice_does_not_lose_it(db, drain, monkeypatch):
    def crash(self, new, now):
        if new:
            raise ConnectionError("injected")

    db.outbox_events.insert_one({"eventId": "e"})
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):  # noqa: PT012
        patch.setattr(EventStates, "publish_notices", crash)
        drain()
    assert (event(db, "e")["status"], notices(db)) == ("FAILED", [])
    drain()
    assert [one["type"] for one in notices(db)] == ["outbox.event.failed"]


@pytest.mark.parametrize("key", [None, "k"])
def test_a_cancelled_delivery_stays_cancelled_and_never_goes_before_its_time(
    db, admin, outbox, drain, receiver, add_endpoint, key
):
    add_endpoint()
    outbox.publish("a", event_id="e", ordering_key=key, not_before=timedelta(days=365))
    drain()
    (waiting,) = admin.deliveries.list()
    admin.deliveries.cancel(waiting.id)
    assert admin.deliveries.replay_matching(endpoint="hook") == Replayed()
    with pytest.raises(Conflict, match="cancelled"):
        admin.events.replay("e")
    db.outbox_events.update_one({"eventId": "e"}, {"$set": {"status": "PENDING"}})
    drain()
    assert admin.deliveries.get(waiting.id).reason == "cancelled"

    assert admin.deliveries.replay_matching(include_cancelled=True) == Replayed(1)
    drain()
    again = admin.deliveries.get(waiting.id)
    assert (again.waiting, again.due_at, receiver.requests) == ("not_before", waiting.due_at, [])


def test_replaying_an_event_sends_its_failed_delivery_and_not_its_cancelled_one(
    admin, outbox, drain, receiver, add_endpoint
):
    add_endpoint("failed")
    add_endpoint("cancelled", retry_schedule=["1d"])
    receiver.respond = lambda request: 500
    outbox.publish("a", event_id="e")
    drain(max_attempts=1)
    admin.deliveries.cancel(admin.deliveries.list(endpoint="cancelled").items[0].id)
    receiver.respond = lambda request: 200
    assert admin.events.replay("e") == Replayed(1, skipped=1)
    drain()
    assert admin.events.replay("e", include_cancelled=True) == Replayed(1)
    drain()
    assert [request.path for request in receiver.requests[2:]] == ["/failed", "/cancelled"]


def test_discarding_takes_only_the_failed_events_that_were_asked_for(
    db, store, admin, outbox, drain, receiver, add_endpoint
):
    add_endpoint("noisy", ["one", "both", "fine"])
    add_endpoint("ledger", ["both", "other"], block_on_failure=True)
    receiver.respond = lambda request: 200 if request.webhook_id == "fine" else 500
    for key in ("one", "both", "other", "fine"):
        outbox.publish(key, event_id=key)
    outbox.publish("other", event_id="blocks", ordering_key="k")
    db.outbox_events.insert_many([{"eventId": "malformed"}, {"eventId": "x", "tenant": "acme"}])
    drain(max_attempts=1)

    assert store.retention.count_dead_letters(100) == 6
    for event_id, why in (("fine", "is DONE"), ("blocks", "ordering key")):
        with pytest.raises(Conflict, match=why):
            admin.events.discard(event_id)
    assert admin.events.discard_failed(until=ago(3600)) == Discarded()
    assert admin.events.discard_failed(endpoint="noisy") == Discarded(1, skipped=1)
    with pytest.raises(NotFound):
        admin.events.get("one")
    admin.events.discard("other")
    assert admin.events.discard_failed() == Discarded(2, skipped=1)
    assert db.outbox_events.distinct("eventId", {"status": "FAILED"}) == ["blocks", "x"]
    assert db.outbox_deliveries.distinct("eventId") == ["blocks", "fine"]
    assert db.outbox_attempts.count_documents({}) == store.retention.count_dead_letters(100) == 2
    entries = db.outbox_audit.find({"action": {"$regex": "discarded"}}, sort=[("_id", 1)])
    told = [one["subject"] or one["details"]["discarded"] for one in entries]
    assert told == [0, 1, "other", 2]
