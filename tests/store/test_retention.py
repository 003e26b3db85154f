from datetime import timedelta

import pytest

from outbox.dispatch.upkeep import remove_finished
from tests.support.dispatching import ago, delivery, event
from tests.support.waiting import wait_for


@pytest.fixture
def sweep(store, settings):
    def run(days=8):
        while remove_finished(store, settings, ago(0) + timedelta(days=days)):
            pass

    return run


def kept(db):
    return sorted(
        row["eventId"] for row in db.outbox_events.find({"exchange": {"$ne": "outbox.system"}})
    )


def test_finished_events_go_with_all_their_records_and_open_ones_stay(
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
    sweep()
    assert kept(db) == ["blocks"]


def test_a_replay_that_races_with_retention_keeps_its_event(
    db, store, outbox, drain, receiver, add_endpoint, sweep, monkeypatch
):
    add_endpoint()
    outbox.publish("a", "body", event_id="e")
    drain()
    remove = store.retention.remove_deliveries

    def replay_first(event_ids):
        assert len(event_ids) == 1  # retention has just seen that nothing is open
        store.deliveries.replay_if_finished([delivery(db, "e")["_id"]], "DONE", ago(0))
        remove(event_ids)

    monkeypatch.setattr(store.retention, "remove_deliveries", replay_first)
    sweep()
    drain()
    assert [request.body for request in receiver.requests] == [b"body"] * 2
    assert event(db, "e")["status"] == "DONE"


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
