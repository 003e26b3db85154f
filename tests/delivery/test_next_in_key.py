"""The worker that ends the head of a line starts the next delivery itself."""

import math
from unittest.mock import Mock

import pytest
from pymongo.errors import AutoReconnect

from outbox import NewEvent
from outbox.delivery.recording import record
from outbox.model.delivery import DONE, HAND_BACK
from outbox.model.reply import Outcome, Reply
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import ago, delivery, start_claims


@pytest.fixture
def head(store, settings, outbox, leader, add_endpoint):
    """Starts the first of three events with one key, and makes it a success."""

    def start(second=None, **options):
        add_endpoint(**options)
        fields = [{}, second or {}, {}]
        outbox.publish_many(
            NewEvent("a", event_id=str(n), ordering_key="k", **own) for n, own in enumerate(fields)
        )
        leader.run()
        leader.run()
        (job,) = start_claims(store, settings, leader.outlet.sent, "run")
        job.reply, job.decision, job.turn_ends = Reply(Outcome.SUCCEEDED), DONE, math.inf
        return job

    return start


@pytest.fixture
def go_on(store, settings):
    return lambda job: record(store, settings, [job], "worker", go_on=True)


def test_the_successor_has_its_own_claim_and_the_heads_place_under_the_cap(db, head, go_on):
    first = head()
    (second,) = go_on(first)
    assert (second.event.event_id, second.run.attempt, second.decision) == ("1", 1, None)
    assert second.claim.task_id != first.claim.task_id
    assert db.outbox_deliveries.distinct("eventId", {"claimExpiresAt": {"$exists": True}}) == ["1"]
    assert (delivery(db, "0")["status"], delivery(db, "1")["run"]) == ("DONE", second.run.id)


@pytest.mark.parametrize(
    "case",
    [
        {"rate_limit": 100},
        {"second": {"not_before": ago(-3600)}},
        {"second": {"payload": "x" * 99_999}},
    ],
    ids=["a rate limit", "not due", "larger"],
)
def test_the_line_goes_back_to_the_poller(db, head, go_on, case):
    assert go_on(head(**case)) == []
    assert (delivery(db, "0")["status"], delivery(db, "1")["attempts"]) == ("DONE", 0)


def test_a_turn_that_is_over_lets_other_lines_go_first(head, go_on):
    first = head()
    first.turn_ends = 0
    assert go_on(first) == []


def test_a_pause_holds_the_successor(admin, head, go_on):
    first = head()
    admin.endpoints.pause("hook")
    assert [job.decision for job in go_on(first)] == [HAND_BACK]


@pytest.fixture
def has_read_ahead(head, go_on, monkeypatch):
    """Returns the second delivery as a success. Its worker has read the third already."""
    monkeypatch.setattr("outbox.delivery.next_in_key.READ_AHEAD_FOR", 600)
    (second,) = go_on(head())
    second.reply, second.decision = Reply(Outcome.SUCCEEDED), DONE
    return second


def test_a_quick_line_goes_on_without_a_read(store, has_read_ahead, go_on, monkeypatch):
    for part in ("delivery_queries", "event_queries", "endpoints"):
        monkeypatch.setattr(store, part, None)
    assert [(job.event.event_id, job.decision) for job in go_on(has_read_ahead)] == [("2", None)]


def test_what_was_read_ahead_is_not_used_for_long(admin, has_read_ahead, go_on):
    admin.endpoints.pause("hook")
    has_read_ahead.read_at -= 601
    assert [job.decision for job in go_on(has_read_ahead)] == [HAND_BACK]


def test_a_payload_that_was_read_ahead_and_then_erased_is_not_sent(
    db, admin, has_read_ahead, go_on
):
    admin.events.erase_payload("2")
    assert go_on(has_read_ahead) == []
    assert (delivery(db, "1")["status"], delivery(db, "2")["status"]) == ("DONE", "FAILED")


def test_a_worker_that_lost_its_claim_starts_no_successor(db, settings, leader, head, go_on):
    first = head()
    db.outbox_deliveries.update_one({"eventId": "0"}, {"$set": {"claimExpiresAt": ago(1)}})
    assert recover(MongoRecoveryStore(db, settings), leader.outlet).republished == 1
    assert go_on(first) == []
    assert (delivery(db, "0")["status"], delivery(db, "1")["status"]) == ("CLAIMED", "PENDING")


def test_a_repeat_after_a_lost_answer_finds_the_successor_that_it_started(
    db, store, head, go_on, monkeypatch
):
    first, write = head(), store.deliveries.pass_on_if_running

    def lose_the_answer(*arguments):
        write(*arguments)
        raise AutoReconnect("connection closed")

    with monkeypatch.context() as patch:
        patch.setattr(store.deliveries, "pass_on_if_running", lose_the_answer)
        with pytest.raises(AutoReconnect):
            go_on(first)
    assert [job.claim.event_id for job in go_on(first)] == ["1"]
    assert (delivery(db, "1")["attempts"], delivery(db, "2")["attempts"]) == (1, 0)


def test_recovery_ends_a_finished_heads_claim_that_a_failover_left(
    db, store, settings, head, go_on
):
    go_on(head())
    db.outbox_deliveries.update_one({"eventId": "0"}, {"$set": {"claimExpiresAt": ago(1)}})
    assert recover(MongoRecoveryStore(db, settings)).recovered == 0
    assert store.delivery_queries.open_claims() == 1


def test_a_repeated_record_plans_no_second_set_of_successors(
    store, settings, outbox, leader, add_endpoint, monkeypatch
):
    add_endpoint()
    outbox.publish_many(NewEvent("a", ordering_key=key) for key in "kkjj")
    leader.run()
    leader.run()
    first, second = jobs = start_claims(store, settings, leader.outlet.sent, "run")
    for job in jobs:
        job.reply, job.decision = Reply(Outcome.SUCCEEDED), DONE
    first.turn_ends, second.turn_ends = math.inf, 0
    with monkeypatch.context() as patch:
        patch.setattr(store.attempts, "record", Mock(side_effect=AutoReconnect))
        with pytest.raises(AutoReconnect):
            record(store, settings, jobs, "worker", go_on=True)
    first.turn_ends, second.turn_ends = 0, math.inf
    assert record(store, settings, jobs, "worker", go_on=True) == [first.successor]
