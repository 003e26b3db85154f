"""Events with one ordering key reach an endpoint one at a time, in order."""

from datetime import timedelta

import pytest
from bson import Timestamp

from outbox import NewEvent
from outbox.model.delivery import new_token
from outbox.store.events.states import EventClaim
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import ago, claim_events, count, delivery, event
from tests.support.waiting import wait_for


def arrived(receiver, path="/hook"):
    return [request.webhook_id for request in receiver.requests if request.path == path]


def publish_in_line(outbox, ids="123"):
    for event_id in ids:
        outbox.publish("a", event_id=event_id, ordering_key="k")


def test_a_failing_head_holds_its_key_but_no_other(db, outbox, receiver, add_endpoint, start):
    add_endpoint()

    def respond(request):
        if request.webhook_id == "1" and arrived(receiver).count("1") <= 2:
            wait_for(lambda: "other" in arrived(receiver))
            return 500
        return 200

    receiver.respond = respond
    publish_in_line(outbox)
    outbox.publish("a", event_id="other", ordering_key="j")
    start(workers=2)
    wait_for(lambda: count(db.outbox_events, "DONE") == 4)
    assert [id_ for id_ in arrived(receiver) if id_ != "other"] == ["1", "1", "1", "2", "3"]
    assert arrived(receiver).index("other") <= 1


def test_many_keys_keep_their_order_across_workers(db, outbox, receiver, add_endpoint, start):
    add_endpoint()
    start(workers=2)
    for first in range(0, 400, 100):
        outbox.publish_many(
            NewEvent("a", event_id=str(n), ordering_key=str(n % 20))
            for n in range(first, first + 100)
        )
    wait_for(lambda: count(db.outbox_events, "DONE") == 400, timeout=120)
    numbers = [int(id_) for id_ in arrived(receiver)]
    for key in range(20):
        assert [n for n in numbers if n % 20 == key] == list(range(key, 400, 20))


@pytest.mark.parametrize(("with_seq", "expected"), [(True, "312"), (False, "123")])
def test_raw_inserts_go_by_seq_else_by_id(db, drain, receiver, add_endpoint, with_seq, expected):
    add_endpoint()
    for number, key in ((3, 7), (1, "7"), (2, 7)):
        seq = {"seq": Timestamp(0, 0)} if with_seq else {}
        db.outbox_events.insert_one({"_id": number, "routingKey": "a", "orderingKey": key, **seq})
    drain()
    assert arrived(receiver) == list(expected)


def test_each_endpoint_has_its_own_line(outbox, drain, receiver, add_endpoint):
    add_endpoint()
    add_endpoint("stuck")
    receiver.respond = lambda request: 500 if request.path == "/stuck" else 200
    publish_in_line(outbox)
    drain()
    assert (arrived(receiver), arrived(receiver, "/stuck")) == (["1", "2", "3"], ["1"])


def test_a_failed_head_releases_its_key_by_default(outbox, drain, receiver, add_endpoint):
    add_endpoint()
    receiver.respond = lambda request: 500 if request.webhook_id == "1" else 200
    publish_in_line(outbox)
    assert drain(max_attempts=1).succeeded == ("2", "3")


@pytest.mark.parametrize("action", ["replay", "cancel", "unblock"])
def test_a_failed_head_may_block_until_an_operator_acts(
    db, admin, outbox, drain, receiver, add_endpoint, action
):
    add_endpoint(block_on_failure=True)
    receiver.respond = lambda request: 500
    publish_in_line(outbox)
    drain(max_attempts=1)
    assert (arrived(receiver), event(db, "1")["status"]) == (["1"], "FAILED")

    receiver.respond = lambda request: 200
    if action == "unblock":
        admin.endpoints.update("hook", block_on_failure=False)
    else:
        getattr(admin.deliveries, action)(delivery(db, "1")["_id"])
    assert drain().succeeded == (("1", "2", "3") if action == "replay" else ("2", "3"))


def test_a_delayed_event_keeps_its_place(outbox, drain, add_endpoint):
    add_endpoint()
    publish_in_line(outbox, "1")
    outbox.publish("a", event_id="2", ordering_key="k", not_before=timedelta(hours=1))
    publish_in_line(outbox, "3")
    assert drain().succeeded == ("1",)


def test_a_replay_goes_after_the_head_and_before_the_rest(
    db, admin, outbox, drain, receiver, add_endpoint
):
    add_endpoint()
    receiver.respond = lambda request: 500 if request.webhook_id == "2" else 200
    publish_in_line(outbox)
    drain()
    receiver.respond = lambda request: 200
    admin.deliveries.replay(delivery(db, "1")["_id"])
    assert drain().succeeded == ()
    admin.deliveries.replay(delivery(db, "2")["_id"])
    assert drain().succeeded == ("2", "1", "3")


def test_nothing_is_routed_past_a_dead_leaders_claim(
    db, store, settings, outbox, drain, add_endpoint
):
    add_endpoint()
    publish_in_line(outbox, "1")
    claim_events(store, EventClaim(new_token(ago(60)), ago(60), ago(30)), 10)
    publish_in_line(outbox, "23")
    outbox.publish("a", event_id="other", ordering_key="j")
    assert drain(poll_interval=60, lease_time=61).succeeded == ("other",)
    assert event(db, "2")["status"] == "PENDING"
    assert recover(MongoRecoveryStore(db, settings)).reset == 1
    assert drain().succeeded == ("1", "2", "3")
