"""Every rule of docs/explanation/recovery.md, on real MongoDB."""

import json

import pytest
import redis
from pymongo.errors import AutoReconnect

from outbox import NewEvent
from outbox.celery.transport.publisher import KombuPublisher, QueueFull
from outbox.dispatch.settle import settle
from outbox.leader import Election, Failed, Skipped
from outbox.local.ports import free_port
from outbox.model.delivery import DONE, new_token
from outbox.recovery.job import RecoveryJob
from outbox.settings import Settings
from outbox.store.events.states import EventClaim
from outbox.store.shards import Partition
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import (
    RecordingPublisher,
    ago,
    attempts,
    claim_events,
    count,
    delivery,
    event,
    start_claims,
)


@pytest.fixture(autouse=True)
def _hook(add_endpoint):
    add_endpoint(max_concurrency=5000)


@pytest.fixture
def stale(db, store, outbox, leader):
    """Makes stale claims, the first the oldest. Returns the messages of the deliveries."""

    def make(deliveries=(), events=(), started=()):
        outbox.publish_many(NewEvent("a", "body", event_id=id_) for id_ in deliveries)
        messages = {claim.event_id: claim for claim in leader.run().claims}
        for id_ in started:
            start_claims(store, leader.settings, [messages[id_]], f"run-{id_}", "dead")
        outbox.publish_many(NewEvent("a", "body", event_id=id_) for id_ in events)
        claim_events(store, EventClaim(new_token(ago(0)), ago(0), ago(0)), 100)
        for age, id_ in enumerate(reversed([*deliveries, *events]), start=10):
            collection = db.outbox_deliveries if id_ in deliveries else db.outbox_events
            collection.update_one({"eventId": id_}, {"$set": {"claimExpiresAt": ago(age)}})
        return messages

    return make


@pytest.fixture
def claims(db, settings):
    return MongoRecoveryStore(db, settings)


@pytest.fixture
def publisher():
    return RecordingPublisher()


def fail(monkeypatch, claims, step, event_id=None):
    """Makes a step of the store raise: always, or whenever that event is in the batch."""
    real = getattr(claims, step)

    def failing(batch, *arguments):
        if event_id is None or any(claim.event_id == event_id for claim in batch):
            raise AutoReconnect(f"{step} failed")
        return real(batch, *arguments)

    monkeypatch.setattr(claims, step, failing)


def before(monkeypatch, claims, step, action):
    real = getattr(claims, step)
    monkeypatch.setattr(claims, step, lambda *arguments: (action(), real(*arguments))[1])


def is_stale(db, event_id):
    found = delivery(db, event_id)
    return found["status"] == "CLAIMED" and found["claimExpiresAt"] < ago(0).replace(tzinfo=None)


def pending(collection):
    return sorted(row["eventId"] for row in collection.find({"status": "PENDING"}))


def start(store, message):
    jobs = start_claims(store, Settings(), [message], new_token(ago(0)), "living")
    return [job.run for job in jobs]


@pytest.mark.parametrize(("refill", "reset"), [(True, "wxy"), (False, "wx")])
def test_the_worked_example(db, stale, claims, publisher, refill, reset):
    stale(deliveries="abc", events="wxyz")
    publisher.failing = {"a"}
    result = recover(claims, publisher, batch_limit=5, refill=refill)
    assert (result.republished, result.reset, result.failed) == (2, len(reset), 1)
    assert (result.recovered, result.skipped, result.error) == (5 if refill else 4, 0, None)
    assert [message.event_id for message in publisher.sent] == ["b", "c"]
    assert pending(db.outbox_events) == list(reset)
    assert [is_stale(db, id_) for id_ in "abc"] == [True, False, False]


def test_without_a_publisher_everything_is_reset_oldest_first(db, stale, claims):
    stale(deliveries="ab", events="xy")
    assert recover(claims, batch_limit=3).counts()["reset"] == 3
    assert (pending(db.outbox_deliveries), pending(db.outbox_events)) == (["a", "b"], ["x"])


def test_a_limit_of_0_is_no_limit(stale, claims, publisher):
    stale(deliveries="abc", events="xy")
    result = recover(claims, publisher, batch_limit=0)
    assert (result.republished, result.reset) == (3, 2)


def test_a_used_up_budget_does_not_turn_into_no_limit(db, stale, claims, publisher):
    stale(deliveries="abc", events="xy")
    result = recover(claims, publisher, batch_limit=2)
    assert (result.republished, result.reset) == (2, 0)
    assert is_stale(db, "c")
    assert count(db.outbox_events, "CLAIMED") == 2


def test_deliveries_that_phase_1_did_not_load_are_reset(db, stale, claims, publisher):
    stale(deliveries="abcd")
    publisher.failing = {"a"}
    result = recover(claims, publisher, batch_limit=2)
    assert (result.republished, result.reset, pending(db.outbox_deliveries)) == (1, 1, ["c"])


@pytest.mark.parametrize("deliveries", ["", "a"])
def test_stale_events_share_one_write(stale, claims, publisher, monkeypatch, deliveries):
    stale(deliveries=deliveries, events="xyz")
    seen, reset = [], claims.reset
    monkeypatch.setattr(claims, "reset", lambda batch: seen.append(len(batch)) or reset(batch))
    assert recover(claims, publisher).reset == 3
    assert seen == [3]


def test_a_claim_without_a_destination_is_skipped_then_failed(db, store, stale, claims, publisher):
    stale(deliveries="ab", events="xy")
    db.outbox_deliveries.update_one({"eventId": "a"}, {"$unset": {"endpoint": ""}})
    result = recover(claims, publisher, batch_limit=3)
    assert result.counts() == {
        "republished": 1,
        "reset": 2,
        "skipped": 1,
        "failed": 0,
        "abandoned": 1,
    }
    assert [message.event_id for message in publisher.sent] == ["b"]
    settle(store, ago(0), 10)  # The store's clock may lag behind the one that recovery has read.
    assert (event(db, "a")["status"], event(db, "a")["lastError"]) == (
        "FAILED",
        "the endpoint was deleted",
    )


@pytest.mark.parametrize("with_publisher", [True, False])
@pytest.mark.parametrize(
    ("used", "named"),
    [({"failures": 20}, "OUTBOX_MAX_ATTEMPTS"), ({"crashes": 9}, "OUTBOX_MAX_CRASHES")],
)
def test_a_claim_that_used_its_attempts_fails(
    db, stale, claims, publisher, used, named, with_publisher
):
    stale(deliveries="a", started="a")
    db.outbox_deliveries.update_one({}, {"$set": used})
    result = recover(claims, publisher if with_publisher else None)
    assert (result.recovered, result.abandoned, publisher.sent) == (0, 1, [])
    assert delivery(db, "a")["status"] == "FAILED"
    assert named in delivery(db, "a")["lastError"]


def test_the_new_token_starts_before_the_mark_and_that_counts(
    db, store, stale, claims, publisher, monkeypatch
):
    old = stale(deliveries="ab")

    def a_worker_is_quick():
        assert is_stale(db, "a")  # reserving did not refresh it
        store.deliveries.finish_if_running({DONE: start(store, publisher.sent[0])}, ago(0))
        assert start(store, publisher.sent[1])

    before(monkeypatch, claims, "mark", a_worker_is_quick)
    assert recover(claims, publisher).republished == 2
    assert publisher.sent[0].token != old["a"].token
    assert (delivery(db, "a")["status"], delivery(db, "b")["worker"]) == ("DONE", "living")


def test_a_mark_that_matched_nothing_is_not_counted(store, stale, claims, publisher, monkeypatch):
    old = stale(deliveries="a")
    before(monkeypatch, claims, "mark", lambda: start(store, old["a"]))
    result = recover(claims, publisher)
    assert (result.recovered, result.failed, len(publisher.sent)) == (0, 0, 1)


def test_the_earlier_message_of_an_unstarted_claim_still_starts_it(
    db, store, stale, claims, publisher
):
    old = stale(deliveries="a")
    recover(claims, publisher)
    assert start(store, old["a"])
    assert not start(store, publisher.sent[0])
    assert (delivery(db, "a")["attempts"], delivery(db, "a").get("crashes", 0)) == (1, 0)


def test_a_run_that_vanished_is_fenced_off_and_recorded(db, store, stale, claims, publisher):
    old = stale(deliveries="a", started="a")
    recover(claims, publisher)
    found = delivery(db, "a")
    assert (found["attempts"], found["crashes"], found.get("failures", 0)) == (2, 1, 0)
    assert found.keys().isdisjoint({"run", "worker", "startedAt"})
    assert [(a["outcome"], a["worker"]) for a in attempts(db)] == [("interrupted", "dead")]
    assert not start(store, old["a"])
    assert start(store, publisher.sent[0])
    assert (publisher.sent[0].event_id, event(db, "a")["payload"]) == ("a", "body")


@pytest.mark.parametrize("step", ["reserve", "mark"])
def test_an_error_on_one_entry_leaves_it_stale_and_uncounted(
    db, stale, claims, publisher, monkeypatch, step
):
    stale(deliveries="abc")
    fail(monkeypatch, claims, step, "b")
    result = recover(claims, publisher)
    assert (result.republished, result.reset, result.error) == (2, 0, None)
    assert list(result.errors) == [delivery(db, "b")["_id"]]
    assert len(publisher.sent) == (3 if step == "mark" else 2)
    monkeypatch.undo()
    assert recover(claims, publisher).republished == 1
    assert publisher.sent[-1].event_id == "b"


def test_an_error_in_clearing_is_ignored(stale, claims, publisher, monkeypatch):
    stale(deliveries="a", started="a")
    fail(monkeypatch, claims, "clear")
    result = recover(claims, publisher)
    assert (result.republished, result.failed, result.error) == (1, 0, None)


def test_an_error_on_one_reset_does_not_fail_the_pass(db, stale, claims, publisher, monkeypatch):
    stale(deliveries="a", events="xyz")
    fail(monkeypatch, claims, "reset", "y")
    result = recover(claims, publisher)
    assert (result.reset, result.failed, result.error) == (2, 1, None)
    assert pending(db.outbox_events) == ["x", "z"]


@pytest.mark.parametrize(
    ("step", "deliveries", "recovered"),
    [("load", "a", 0), ("list_stale", "ab", 2), ("reset", "", 0)],
)
def test_a_pass_that_fails_reports_what_it_had_recovered(
    stale, claims, publisher, monkeypatch, step, deliveries, recovered
):
    stale(deliveries=deliveries, events="x")
    fail(monkeypatch, claims, step)
    result = recover(claims, publisher)
    assert (str(result.error), result.recovered) == (f"{step} failed", recovered)


@pytest.mark.parametrize("step", ["reserve", "reset", "fail"])
def test_a_claim_that_is_live_again_is_never_taken(db, stale, claims, publisher, monkeypatch, step):
    stale(deliveries="a", events="x" if step == "reset" else "", started="a")
    if step == "fail":
        db.outbox_deliveries.update_one({}, {"$set": {"crashes": 9}})

    def renew():
        for collection in (db.outbox_deliveries, db.outbox_events):
            collection.update_many({"status": "CLAIMED"}, {"$set": {"claimExpiresAt": ago(-30)}})

    before(monkeypatch, claims, step, renew)
    result = recover(claims, publisher if step == "reserve" else None)
    assert (result.recovered, result.abandoned, publisher.sent) == (0, 0, [])
    assert (delivery(db, "a")["run"], pending(db.outbox_events)) == ("run-a", [])


def test_claims_that_have_not_expired_are_left_alone(outbox, leader, claims, publisher):
    outbox.publish("a")
    leader.run()
    assert not any(recover(claims, publisher).counts().values())


def test_full_passes_follow_at_once_and_hopeless_claims_starve_none(db, store, settings, stale):
    stale(deliveries="abcdefg")
    db.outbox_deliveries.update_many({"eventId": {"$lte": "d"}}, {"$set": {"failures": 20}})
    job = RecoveryJob(store, KombuPublisher(settings), settings.changed(recovery_batch_limit=2))
    passes = job.run(catch_up=True).value
    assert sum(result.abandoned for result in passes) == 4
    assert sum(result.recovered for result in passes) == 3
    assert not any(is_stale(db, id_) for id_ in "abcdefg")


def test_recovery_runs_under_its_own_lease(store, settings, stale):
    stale(deliveries="a")
    job = RecoveryJob(store, KombuPublisher(settings), settings)
    with Election(store.leases, settings.lease_name("recover")).hold():
        assert job.run(catch_up=False) == Skipped()
    with Election(store.leases, settings.lease_name("poll")).hold():
        assert job.run(catch_up=False).value[0].republished == 1


def test_the_elections_of_every_partition_count_as_those_of_recovery(store, settings):
    for slot in range(2):
        job = RecoveryJob(store, KombuPublisher(settings), settings, partition=Partition(slot, 2))
        job.run(catch_up=False)
    store.stats.flush(store.clock.now())
    assert store.stats.totals()["elections"] == {"recover": {"elected": 2}}


def test_an_error_after_the_pass_is_logged_once(store, settings, monkeypatch, caplog):
    fail(monkeypatch, store.workers, "note_pulse")
    job = RecoveryJob(store, KombuPublisher(settings), settings)
    for _ in range(2):
        assert isinstance(job.run(catch_up=False), Failed)
    assert sum("note_pulse failed" in message for message in caplog.messages) == 1


def test_republishing_does_not_grow_the_queue_without_bound(
    db, store, settings, stale, claims, redis_url
):
    stale(deliveries=[str(number) for number in range(60)])
    publisher = KombuPublisher(settings, store.delivery_queries.open_claims)
    for _ in range(5):
        result = recover(claims, publisher)
        db.outbox_deliveries.update_many({}, {"$set": {"claimExpiresAt": ago(1)}})
    publisher.close()
    with redis.Redis.from_url(redis_url) as broker:
        assert broker.llen(settings.queue_name("deliver")) == 120
    assert {type(error) for error in result.errors.values()} == {QueueFull}


def test_the_command_runs_one_pass_that_a_worker_can_finish(db, stale, stack, receiver):
    stale(deliveries="abc", events="x", started="a")
    command = stack.run("python", "-m", "recovery")
    assert command.wait() == 0
    counts = json.loads(command.log.splitlines()[-1])
    assert (counts["republished"], counts["reset"]) == (3, 1)
    stack.worker()  # with no beat: only the messages that the command sent can do this
    assert sorted(request.webhook_id for request in receiver.wait_for(3)) == ["a", "b", "c"]


def test_the_command_reports_a_broker_that_is_away(db, stale, stack):
    stale(deliveries="a", events="x")
    command = stack.run(
        "python", "-m", "recovery", OUTBOX_BROKER_URL=f"redis://127.0.0.1:{free_port()}"
    )
    assert command.wait() == 1
    counts = json.loads(command.log.splitlines()[-1])
    assert (counts["failed"], counts["reset"], is_stale(db, "a")) == (1, 1, True)
