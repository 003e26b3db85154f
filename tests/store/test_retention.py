import itertools
from datetime import timedelta

import pytest
from pymongo.collection import Collection

from outbox.dispatch.backfill import advance_backfills
from outbox.dispatch.upkeep import remove_finished
from outbox.migration.events import mark_dead_letters
from tests.support.dispatching import ago, delivery, event
from tests.support.waiting import wait_for


@pytest.fixture
def sweep(store, settings):
    def run(days=8, **changes):
        while remove_finished(store, settings.changed(**changes), ago(0) + timedelta(days=days)):
            pass

    return run


def kept(db):
    return sorted(
        row["eventId"] for row in db.outbox_events.find({"exchange": {"$ne": "outbox.system"}})
    )


def test_finished_events_go_with_all_their_records_and_open_and_failed_ones_stay(
    db, outbox, drain, receiver, add_endpoint, sweep
):
    add_endpoint(keys=["a"])
    receiver.respond = lambda request: 200 if request.webhook_id == "done" else 500
    outbox.publish("a", event_id="done")
    outbox.publish("a", event_id="failed")
    outbox.publish("b", event_id="unrouted")
    db.outbox_events.insert_one({"eventId": "malformed"})
    drain(max_attempts=1)
    outbox.publish("a", event_id="retrying")
    drain()
    outbox.publish("a", event_id="pending")
    sweep(days=6)
    assert len(kept(db)) == 6
    sweep()
    assert kept(db) == ["failed", "malformed", "pending", "retrying"]
    sweep(failed_retention="9d")
    assert len(kept(db)) == 4
    sweep(days=2, failed_retention="1d")
    assert kept(db) == ["pending", "retrying"]
    assert db.outbox_deliveries.count_documents({}) == db.outbox_attempts.count_documents({}) == 1


def test_a_head_that_blocks_its_key_stays_and_holds_up_no_other(
    db, outbox, drain, receiver, add_endpoint, sweep, monkeypatch
):
    monkeypatch.setattr("outbox.dispatch.upkeep._REMOVAL_BATCH", 1)
    add_endpoint(block_on_failure=True)
    receiver.respond = lambda request: 500
    for event_id, key in (("blocks", "k"), ("plain", None)):
        outbox.publish("a", event_id=event_id, ordering_key=key)
        drain(max_attempts=1)
    sweep(failed_retention="7d")
    assert kept(db) == ["blocks"]


def test_cancelled_and_expired_events_are_no_dead_letters_in_either_format(
    db, store, settings, admin, outbox, drain, receiver, add_endpoint, sweep
):
    add_endpoint("slow", ["a", "b"])
    add_endpoint("broken", ["b"])
    admin.endpoints.pause("slow")
    receiver.respond = lambda request: 500
    outbox.publish("a", event_id="cancelled")
    outbox.publish("b", event_id="mixed")
    db.outbox_events.insert_one({"eventId": "expired", "routingKey": "a", "expiresAt": ago(1)})
    db.outbox_events.insert_one({"eventId": "malformed"})
    drain(max_attempts=1)
    for waiting in admin.deliveries.list(status="PENDING"):
        admin.deliveries.cancel(waiting.id)
    marked = {"outbox.deadLetter": {"$exists": True}}
    assert len(admin.events.list(status="FAILED").items) == 4
    assert db.outbox_events.distinct("eventId", marked) == ["malformed", "mixed"]

    db.outbox_events.update_many({}, {"$unset": {"outbox.deadLetter": ""}})
    mark_dead_letters(store)
    sweep(days=400)
    assert kept(db) == ["malformed", "mixed"]


def before_call(monkeypatch, number, action):
    """Run `action` just before the store's n-th call to MongoDB. Returns the calls so far."""
    calls = []

    def counted(method):
        def call(*args, **options):
            calls.append(method.__name__)
            if len(calls) == number + 1:
                action()
            return method(*args, **options)

        return call

    for name in ("find", "distinct", "update_many", "delete_many", "insert_many"):
        monkeypatch.setattr(Collection, name, counted(getattr(Collection, name)))
    return calls


@pytest.mark.parametrize("interrupted", ["the sweep", "the other"])
@pytest.mark.parametrize("other", ["replay", "backfill"])
def test_an_event_is_removed_whole_or_kept_whole(
    db, store, settings, admin, outbox, drain, receiver, add_endpoint, sweep, other, interrupted
):
    """One of the two runs from start to end before each of the other's calls in turn."""
    add_endpoint("first", ["a"])
    add_endpoint("second", ["a"])
    add_endpoint("late", ["nothing"])

    def reopen():
        if other == "replay":
            admin.deliveries.replay_matching(endpoint="first")
        else:
            admin.endpoints.backfill("late")
            advance_backfills(store, settings, store.clock.now())

    def remove():
        sweep(days=0, failed_retention="7d")

    outcomes = set()
    for number in itertools.count():
        receiver.respond = lambda request: 500
        outbox.publish("a", event_id="e")
        drain(max_attempts=1, breaker_threshold=1000)
        admin.bindings.add("events", "a", endpoint="late")
        db.outbox_events.update_one({"eventId": "e"}, {"$set": {"retainFrom": ago(8 * 86400)}})
        outer, inner = (remove, reopen) if interrupted == "the sweep" else (reopen, remove)
        with pytest.MonkeyPatch.context() as patch:
            calls = before_call(patch, number, inner)
            outer()
        receiver.respond = lambda request: 200
        sent = len(receiver.requests)
        drain()
        paths = [request.path for request in receiver.requests[sent:]]
        statuses = {one.endpoint: one.status for one in admin.deliveries.list()}
        if not event(db, "e"):
            assert (paths, statuses, db.outbox_attempts.count_documents({})) == ([], {}, 0)
        elif other == "replay":
            assert (paths, statuses) == (["/first"], {"first": "DONE", "second": "FAILED"})
        else:
            assert paths == ["/late"]
            assert statuses == {"first": "FAILED", "second": "FAILED", "late": "DONE"}
        outcomes.add(bool(event(db, "e")))
        if len(calls) <= number:
            break
        admin.events.discard_failed()
        admin.bindings.remove("events", "a", endpoint="late")
    assert outcomes == {True, False}


def test_what_a_removal_left_half_way_is_not_replayed_and_goes_later(
    db, admin, outbox, drain, receiver, add_endpoint, sweep
):
    add_endpoint()
    outbox.publish("a", event_id="e")
    drain()
    db.outbox_events.delete_many({})
    assert admin.deliveries.replay_matching(status="DONE").replayed == 0
    sweep()
    assert db.outbox_deliveries.count_documents({}) == db.outbox_attempts.count_documents({}) == 0


def test_retention_waits_for_a_backfill_and_for_nothing_else(
    db, admin, outbox, drain, receiver, add_endpoint, sweep
):
    for number in range(3):
        outbox.publish("a", event_id=f"e{number}")
    outbox.publish("a", event_id="theirs", tenant="acme")
    drain()
    add_endpoint()
    admin.endpoints.backfill("hook")
    sweep()
    assert kept(db) == ["e0", "e1", "e2"]
    drain()
    assert sorted(request.webhook_id for request in receiver.requests) == kept(db)
    sweep()
    assert kept(db) == []


def test_the_delivery_of_a_deleted_event_fails_and_is_removed_in_time(
    db, admin, outbox, drain, add_endpoint, sweep
):
    add_endpoint()
    admin.endpoints.pause("hook")
    outbox.publish("a", event_id="e")
    drain()
    db.outbox_events.delete_many({})
    admin.endpoints.resume("hook")
    drain()
    assert delivery(db, "e")["lastError"] == "the event was deleted from the outbox"
    sweep()
    assert db.outbox_deliveries.count_documents({}) == 0


def test_the_leader_applies_the_retention_setting(db, outbox, receiver, add_endpoint, start):
    add_endpoint()
    outbox.publish("a", event_id="now")
    outbox.publish("a", event_id="later", not_before=timedelta(days=1))
    start(OUTBOX_RETENTION="100ms")
    wait_for(lambda: kept(db) == ["later"])
    assert [request.webhook_id for request in receiver.requests] == ["now"]
