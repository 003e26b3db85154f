"""What a delivery waits for, and what it does not. These count turns, and no seconds."""

from datetime import timedelta

import pytest

from outbox.delivery.recording import report
from outbox.model.hints import Hints
from outbox.model.reply import Outcome
from outbox.store.shards import Partition
from tests.invariants.actors import Actor, at_write
from tests.invariants.poller import Poller
from tests.invariants.rig import BrokenBroker, event

URL = "http://127.0.0.1:9/"


def answer(rig, poller, claims):
    """Deliver these claims, and return those that the poller sends next."""
    rig.finish(jobs := rig.start(claims))
    poller.dispatcher.tell(Hints.of(map(report, jobs)))
    rig.advance(0.1)
    poller.work()
    return rig.broker.take()


def names(claims):
    return [claim.event_id for claim in claims]


@pytest.mark.parametrize("key", ["a", "z"])
def test_a_routing_key_does_not_wait_for_its_tenants_backlog(make_rig, key):
    rig = make_rig(batch_size=20)
    rig.add_endpoint("busy", "m", max_concurrency=2)
    rig.add_endpoint("quiet", key)
    rig.events.insert_many(event(f"e{n}", routingKey="m") for n in range(500))
    (poller := Poller(rig, Partition())).work()
    rig.events.insert_one(event("quiet", routingKey=key))

    rig.advance(rig.settings.poll_interval)
    poller.work()

    assert names(rig.broker.take()) == ["e0", "e1", "quiet"]
    assert rig.events.count_documents({"status": "PENDING"}) > 400


def test_tenants_take_turns_at_an_endpoint_for_all(rig):
    rig.admin.for_tenant("*").endpoints.add("shared", URL, keys=["#"], max_concurrency=1)
    rig.events.insert_many(event(f"a{n}", tenant="a") for n in range(50))
    rig.dispatch()
    rig.events.insert_one(event("b", tenant="b"))
    (poller := Poller(rig, Partition())).work()

    second = answer(rig, poller, rig.broker.take())
    third = answer(rig, poller, second)

    assert sorted(names(second + third)) == ["a1", "b"]


def test_an_ordering_key_does_not_wait_for_a_deleted_endpoints_settling(make_rig):
    rig = make_rig(batch_size=5)
    rig.add_endpoint("all")
    (other := rig.admin.for_tenant("other").endpoints).add("gone", URL, keys=["order.*"])
    other.pause("gone")
    rig.events.insert_many(event(f"e{n}", tenant="other") for n in range(100))
    rig.events.insert_many(event(name, orderingKey="k") for name in ("first", "second"))
    rig.dispatch()
    (poller := Poller(rig, Partition())).work()
    other.delete("gone")
    unsettled = []

    def publish(claims):
        unsettled.append(rig.deliveries.count_documents({"settleAt": {"$exists": True}}))
        return rig.broker.publish(claims)

    poller.publish = publish

    assert names(answer(rig, poller, rig.broker.take())) == ["second"]
    assert unsettled[0] > 50


@pytest.mark.parametrize("cause", ["a worker stops", "the publish fails"])
def test_a_delivery_that_is_handed_back_keeps_its_place(rig, cause):
    rig.admin.endpoints.update("all", max_concurrency=1)
    rig.events.insert_many(event(f"e{n}") for n in range(20))
    rig.dispatch()
    (poller := Poller(rig, Partition())).work()
    if cause == "the publish fails":
        poller.publisher = BrokenBroker()
    if claims := answer(rig, poller, rig.broker.take()):
        rig.store.deliveries.release_if_unstarted(claims)
        poller.dispatcher.tell(Hints(returned=True))
    poller.publisher = rig.broker

    rig.advance(2)
    poller.work()

    assert names(rig.broker.take()) == ["e1"]


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("write", range(4))
def test_one_error_in_any_write_of_a_round_leaves_nothing_to_recovery(rig, write, where):
    rig.events.insert_many([event("plain"), event("ordered", orderingKey="k")])

    poller = Actor(rig.dispatch, at_write(write, where))
    assert poller.paused
    poller.resume("error")
    rig.dispatch()

    assert sorted(names(rig.broker.take())) == ["ordered", "plain"]


def test_a_replay_goes_before_a_later_event_of_its_key_that_is_due_next_year(rig):
    next_year = rig.clock.now() + timedelta(days=365)
    rig.events.insert_one(event("failed", orderingKey="k"))
    rig.events.insert_one(event("later", orderingKey="k", notBefore=next_year))
    assert rig.drain(Outcome.REJECTED) == ["failed"]

    rig.admin.events.replay("failed")

    assert rig.drain() == ["failed"]
    rig.advance(366 * 86400)
    assert rig.drain() == ["later"]
