"""Claiming and publishing, and the fence that the messages meet."""

import dataclasses
from collections import Counter
from functools import partial

import pytest
from pymongo import WriteConcern
from pymongo.errors import AutoReconnect, WriteConcernError

from outbox import NewEvent
from outbox.dispatch.commands import Send
from outbox.dispatch.delivery_queue import DeliveryQueue
from outbox.model.delivery import DONE
from outbox.store import Store
from outbox.store.collections import update_and_read
from outbox.store.events import states
from tests.support.dispatching import Leader, ago, count, delivery, event, start_claims


@pytest.fixture(autouse=True)
def _hook(add_endpoint):
    add_endpoint()


def publish(outbox, ids):
    outbox.publish_many(NewEvent("a", event_id=str(event_id)) for event_id in ids)


def test_events_are_claimed_in_bounded_batches(db, outbox, leader):
    publish(outbox, range(7))
    assert leader.run(batch_size=3).published == tuple("0123456")
    batches = Counter(row["outbox"]["origin"] for row in db.outbox_events.find())
    assert (max(batches.values()), count(db.outbox_events, "ROUTED")) == (3, 7)


def test_a_wide_fan_out_is_cut_into_rounds(db, outbox, leader, add_endpoint):
    for number in range(3):
        add_endpoint(f"more{number}")
    publish(outbox, range(4))
    leader.run(batch_size=4)
    rounds = Counter(row["createdAt"] for row in db.outbox_deliveries.find())
    assert (rounds.total(), max(rounds.values()), count(db.outbox_events, "ROUTED")) == (16, 8, 4)


def test_a_task_id_begins_with_the_event_and_ends_with_the_token(db, outbox, leader):
    publish(outbox, ["evt_1"])
    (claim,) = leader.run().claims
    (token,) = delivery(db, "evt_1")["claimTokens"]
    assert claim.task_id.startswith("evt_1:")
    assert claim.task_id.endswith(f":{token}")


def test_a_failed_publish_keeps_its_place_and_the_batch_goes_on(db, outbox, leader):
    publish(outbox, "abc")
    leader.publisher.failing = {"b"}
    assert leader.run().published == ("a", "c")
    waiting = delivery(db, "b")
    assert (waiting["status"], waiting.get("failures", 0)) == ("PENDING", 0)
    publish(outbox, "d")
    leader.publisher.failing = set()
    assert leader.run().published == ("b", "d")


def test_a_failed_publish_that_cannot_be_stored_is_left_to_recovery(
    db, store, outbox, leader, monkeypatch
):
    def away(*_):
        raise AutoReconnect("no primary")

    publish(outbox, ["evt_1"])
    leader.publisher.failing = {"evt_1"}
    monkeypatch.setattr(store.deliveries, "release_if_unstarted", away)
    with pytest.raises(AutoReconnect):
        leader.run(claim_timeout=0.4, request_timeout=0.2)
    assert delivery(db, "evt_1")["status"] == "CLAIMED"


def test_only_the_first_message_with_the_right_token_starts(db, store, outbox, leader):
    publish(outbox, "a")
    (claim,) = leader.run().claims
    now = store.clock.now()
    start = partial(start_claims, store, leader.settings)
    assert start([claim._replace(token="stale")], "r0") == []
    (run,) = (job.run for job in start([claim, claim], "r1"))
    assert start([claim], "r2") == []
    for late in (
        dataclasses.replace(run, id="r2"),
        dataclasses.replace(run, token="stale", id="r0"),
    ):
        assert store.deliveries.start_if_claimed([late], "worker", now) == set()
    assert store.deliveries.finish_if_running({DONE: [dataclasses.replace(run, id="r2")]}, now) == 0
    assert store.deliveries.finish_if_running({DONE: [run]}, now) == 1
    assert delivery(db, "a")["status"] == "DONE"


def test_an_event_held_by_a_transaction_does_not_stop_the_others(
    db, settings, outbox, mongo_client
):
    publish(outbox, "abc")
    store = Store.connect(settings)
    with mongo_client.start_session() as session, session.start_transaction():
        db.outbox_events.update_one({"eventId": "a"}, {"$set": {"note": 1}}, session=session)
        assert Leader(store, settings).run().published == ("b", "c")
    store.close()
    assert event(db, "a")["status"] == "PENDING"


def test_due_times_follow_the_servers_clock(store, outbox, leader, monkeypatch):
    outbox.publish("a", event_id="e", not_before=ago(-3600))
    assert leader.run().published == ()
    for name in ("now", "estimate"):
        monkeypatch.setattr(store.clock, name, lambda: ago(-86400))
    assert leader.run().published == ("e",)


@pytest.mark.parametrize("kind", ["events", "deliveries"])
def test_claims_are_read_back_after_an_error(store, outbox, leader, kind):
    collection = getattr(store.collections, kind)
    write = collection.update_many

    def lose_the_answer(*arguments, **options):
        del collection.update_many
        write(*arguments, **options)
        raise AutoReconnect("connection closed")

    publish(outbox, "ab")
    if kind == "deliveries":
        Leader(store, leader.settings, slots=0).run()
    collection.update_many = lose_the_answer
    assert sorted(leader.run().published) == ["a", "b"]
    assert "update_many" not in vars(collection)


@pytest.mark.parametrize(
    "error", [AutoReconnect("connection closed"), WriteConcernError("no majority", 64)], ids=repr
)
def test_a_lone_claim_is_read_back_after_an_error(outbox, leader, monkeypatch, error):
    def lose_the_answer(*arguments):
        monkeypatch.undo()
        update_and_read(*arguments)
        raise error

    monkeypatch.setattr(states, "update_and_read", lose_the_answer)
    publish(outbox, "a")
    assert leader.run().published == ("a",)


def test_a_write_that_too_few_members_confirmed_is_not_read(db):
    db.things.insert_one({"_id": 1})
    things = db.things.with_options(write_concern=WriteConcern(w=5))
    with pytest.raises(WriteConcernError):
        update_and_read(things, {"_id": 1}, {"$set": {"ours": True}})


@pytest.mark.parametrize("routed_before", [False, True])
def test_a_leader_that_froze_adds_nothing_to_its_successors_claims(
    db, admin, store, settings, outbox, leader, monkeypatch, routed_before
):
    admin.endpoints.update("hook", max_concurrency=3)
    publish(outbox, range(6))
    if routed_before:
        Leader(store, settings, slots=0).run()
    successor, frozen, plan = Leader(store, settings), [], DeliveryQueue.plan

    def freeze_after_deciding(*arguments, **options):
        commands = plan(*arguments, **options)
        if not frozen and any(isinstance(command, Send) for command in commands):
            frozen.append(True)
            publish(outbox, "abc")
            assert len(successor.run().claims) == 3
        return commands

    monkeypatch.setattr(DeliveryQueue, "plan", freeze_after_deciding)
    leader.run(lease_lost=lambda: bool(frozen))
    assert (count(db.outbox_deliveries, "CLAIMED"), leader.publisher.sent) == (3, [])
    assert count(db.outbox_deliveries, "PENDING") == 6
