"""An event whose only delivery is sent at once is marked ROUTED late, or never."""

from unittest.mock import patch

import pytest

from outbox.delivery.recording import record
from outbox.dispatch import dispatcher
from outbox.dispatch.dispatcher import Dispatcher
from outbox.dispatch.partitions import Partition
from outbox.model.delivery import DONE
from outbox.model.reply import Outcome, Reply
from outbox.store.monitoring.workers import Capacity
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import Inline, RecordingPublisher, ago, event, start_claims


@pytest.fixture
def route(leader, outbox, add_endpoint, monkeypatch):
    """Route the events, and call `marking` with the real write in place of each mark."""
    add_endpoint()
    mark_routed = dispatcher.mark_routed

    def route(*event_ids, marking):
        def mark(store, events, claim):
            return marking(lambda: mark_routed(store, events, claim)) if events else []

        for event_id in event_ids:
            outbox.publish("a", {}, event_id=event_id)
        with monkeypatch.context() as patch:
            patch.setattr(dispatcher, "mark_routed", mark)
            leader.run()

    return route


@pytest.fixture
def deliver(store, settings, leader):
    def deliver():
        (job,) = start_claims(store, settings, [leader.publisher.sent.pop(0)], "run")
        job.reply, job.decision = Reply(Outcome.SUCCEEDED), DONE
        record(store, settings, [job], "worker")

    return deliver


def test_only_an_event_that_is_still_open_is_marked(db, route, deliver):
    route("quick", "slow", marking=lambda mark: deliver() or mark())
    assert (event(db, "quick")["status"], event(db, "slow")["status"]) == ("DONE", "ROUTED")
    assert not db.outbox_events.find_one({"claimToken": {"$exists": True}})


def test_an_event_that_a_transaction_holds_is_marked_afterwards(
    db, mongo_client, store, settings, outbox, add_endpoint
):
    def held_until_the_first_try(*_):
        if publisher.sent and not tries and not session.in_transaction:
            session.start_transaction()
            db.outbox_events.update_one({}, {"$set": {"note": 1}}, session=session)
        return event(db, "held")["status"] == "ROUTED"

    def mark(store, events, claim):
        held = mark_routed(store, events, claim)
        if held:
            tries.append(session.commit_transaction())
        return held

    add_endpoint()
    outbox.publish("a", event_id="held")
    publisher, tries, mark_routed = RecordingPublisher(), [], dispatcher.mark_routed
    poller = Dispatcher(
        store, settings, publisher, lambda: Capacity(1), Partition(), threads=Inline()
    )
    with mongo_client.start_session() as session, patch.object(dispatcher, "mark_routed", mark):
        poller.run(until=held_until_the_first_try)
    assert (len(tries), event(db, "held")["status"]) == (1, "ROUTED")


def test_an_event_that_a_dead_poller_never_marked_is_sent_once(
    db, settings, route, deliver, drain, receiver
):
    route("left", marking=lambda mark: [])
    assert db.outbox_events.update_one(
        {"status": "CLAIMED"}, {"$set": {"claimExpiresAt": ago(1)}}
    ).matched_count
    recover(MongoRecoveryStore(db, settings))
    deliver()
    drain(finish=True)
    assert (event(db, "left")["status"], receiver.requests) == ("DONE", [])


def test_a_filters_verdict_is_kept_when_the_worker_is_first(db, route, deliver, add_endpoint):
    picky = add_endpoint("picky", filter={"wanted": True})
    route("one", marking=lambda mark: deliver() or mark())
    assert (event(db, "one")["status"], event(db, "one")["filteredBy"]) == ("DONE", [picky.id])
