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
        (job,) = start_claims(store, settings, leader.publisher.sent, "run")
        job.reply, job.decision, job.turn_ends = Reply(Outcome.SUCCEEDED), DONE, math.inf
        return job

    return start


@pytest.fixture
def start_next(store, settings):
    return lambda job: record(store, settings, [job], "worker", start_next=True)


def test_the_successor_has_its_own_claim_and_the_heads_place_under_the_cap(db, head, start_next):
    first = head()
    (second,) = start_next(first)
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
def test_the_line_goes_back_to_the_poller(db, head, start_next, case):
    assert start_next(head(**case)) == []
    assert (delivery(db, "0")["status"], delivery(db, "1")["attempts"]) == ("DONE", 0)


def test_a_turn_that_is_over_lets_other_lines_go_first(head, start_next):
    first = head()
    first.turn_ends = 0
    assert start_next(first) == []


def test_a_pause_holds_the_successor(admin, head, start_next):
    first = head()
    admin.endpoints.pause("hook")
    assert [job.decision for job in start_next(first)] == [HAND_BACK]


@pytest.fixture
def has_read_ahead(head, start_next, monkeypatch):
    """Returns the second delivery as a success. Its worker has read the third already."""
    monkeypatch.setattr("outbox.delivery.next_in_key.READ_AHEAD_SECONDS", 600)
    (second,) = start_next(head())
    second.reply, second.decision = Reply(Outcome.SUCCEEDED), DONE
    return second


def test_a_quick_line_goes_on_without_a_read(store, has_read_ahead, start_next, monkeypatch):
    for part in ("delivery_queries", "event_queries", "endpoints"):
        monkeypatch.setattr(store, part, None)
    assert [(job.event.event_id, job.decision) for job in start_next(has_read_ahead)] == [
        ("2", None)
    ]


def test_what_was_read_ahead_is_not_used_for_long(admin, has_read_ahead, start_next):
    admin.endpoints.pause("hook")
    has_read_ahead.read_at -= 601
    assert [job.decision for job in start_next(has_read_ahead)] == [HAND_BACK]


def test_a_payload_that_was_read_ahead_and_then_erased_is_not_sent(
    db, admin, has_read_ahead, start_next
):
    admin.events.erase_payload("2")
    assert start_next(has_read_ahead) == []
    assert (delivery(db, "1")["status"], delivery(db, "2")["status"]) == ("DONE", "FAILED")


def test_a_worker_that_lost_its_claim_starts_no_successor(db, settings, leader, head, start_next):
    first = head()
    db.outbox_deliveries.update_one({"eventId": "0"}, {"$set": {"claimExpiresAt": ago(1)}})
    assert recover(MongoRecoveryStore(db, settings), leader.publisher).republished == 1
    assert start_next(first) == []
    assert (delivery(db, "0")["status"], delivery(db, "1")["status"]) == ("CLAIMED", "PENDING")


def test_a_repeat_after_a_lost_answer_finds_the_successor_that_it_started(
    db, store, head, start_next, monkeypatch
):
    first, write = head(), store.deliveries.finish_and_start_next

    def lose_the_answer(*arguments):
        write(*arguments)
        raise AutoReconnect("connection closed")

    with monkeypatch.context() as patch:
        patch.setattr(store.deliveries, "finish_and_start_next", lose_the_answer)
        with pytest.raises(AutoReconnect):
            start_next(first)
    assert [job.claim.event_id for job in start_next(first)] == ["1"]
    assert (delivery(db, "1")["attempts"], delivery(db, "2")["attempts"]) == (1, 0)


def test_recovery_ends_a_finished_heads_claim_that_a_failover_left(
    db, store, settings, head, start_next
):
    start_next(head())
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
    first, second = jobs = start_claims(store, settings, leader.publisher.sent, "run")
    for job in jobs:
        job.reply, job.decision = Reply(Outcome.SUCCEEDED), DONE
    first.turn_ends, second.turn_ends = math.inf, 0
    with monkeypatch.context() as patch:
        patch.setattr(store.attempts, "record", Mock(side_effect=AutoReconnect))
        with pytest.raises(AutoReconnect):
            record(store, settings, jobs, "worker", start_next=True)
    first.turn_ends, second.turn_ends = 0, math.inf
    assert record(store, settings, jobs, "worker", start_next=True) == [first.successor]
