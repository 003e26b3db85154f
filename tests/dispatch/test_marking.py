"""An event whose only delivery is sent at once is marked ROUTED late, or never."""

import math

import pytest
from outbox.dispatch.context import Context

from outbox.delivery.recording import record
from outbox.dispatch import route_pass
from outbox.model.delivery import DONE
from outbox.model.reply import Outcome, Reply
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import ago, event, start_claims


@pytest.fixture
def route(store, settings, leader, outbox, add_endpoint):
    add_endpoint()
    leader.run()
    context = Context(store, leader.outlet, store.clock, settings, leader.state, is_shared=True)

    def route(*event_ids):
        for event_id in event_ids:
            outbox.publish("a", {}, event_id=event_id)
            route_pass.route_pending(context)

    return route


@pytest.fixture
def deliver(store, settings, leader):
    def deliver():
        (job,) = start_claims(store, settings, [leader.outlet.sent.pop(0)], "run")
        job.reply, job.decision = Reply(Outcome.SUCCEEDED), DONE
        record(store, settings, [job], "worker")

    return deliver


def test_only_an_event_that_is_still_open_is_marked(db, leader, route, deliver):
    route("quick", "slow")
    deliver()
    assert 0 < leader.state.late_marks.write(after=600) <= 600
    assert event(db, "slow")["status"] == "CLAIMED"
    assert leader.state.late_marks.write(after=0) == math.inf
    assert (event(db, "quick")["status"], event(db, "slow")["status"]) == ("DONE", "ROUTED")
    assert not db.outbox_events.find_one({"claimToken": {"$exists": True}})


def test_an_event_that_a_transaction_holds_is_marked_afterwards(db, mongo_client, leader, route):
    route("held")
    with mongo_client.start_session() as session, session.start_transaction():
        db.outbox_events.update_one({}, {"$set": {"note": 1}}, session=session)
        leader.state.late_marks.write(after=0)
    leader.state.late_marks.write(after=0)
    assert event(db, "held")["status"] == "ROUTED"


def test_an_event_that_a_dead_poller_never_marked_is_sent_once(
    db, settings, route, deliver, drain, receiver
):
    route("left")
    db.outbox_events.update_one({}, {"$set": {"claimExpiresAt": ago(1)}})
    recover(MongoRecoveryStore(db, settings))
    deliver()
    drain(finish=True)
    assert (event(db, "left")["status"], receiver.requests) == ("DONE", [])


def test_a_filters_verdict_is_kept_when_the_worker_is_first(
    db, route, deliver, add_endpoint, monkeypatch
):
    picky = add_endpoint("picky", filter={"wanted": True})
    end_claims = route_pass.end_claims
    monkeypatch.setattr(route_pass, "end_claims", lambda *args: deliver() or end_claims(*args))
    route("one")
    assert (event(db, "one")["status"], event(db, "one")["filteredBy"]) == ("DONE", [picky.id])
