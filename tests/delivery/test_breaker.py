"""The circuit breaker tells a dead endpoint from bad events."""

import pytest

from outbox import NewEvent
from outbox.delivery.decide import decide
from outbox.delivery.recording import MAX_RECORDED_OWN_FAULTS, record
from outbox.model.reply import Outcome, Reply
from tests.support.dispatching import ago, delivery, start_claims


def stored(db):
    return db.outbox_endpoints.find_one({"name": "hook"})


def probe(db, drain):
    db.outbox_endpoints.update_one({"name": "hook"}, {"$set": {"probeAt": ago(1)}})
    return drain()


def finish(store, settings, job, outcome):
    job.reply = Reply(outcome, outcome.value)
    job.decision = decide(job.run, job.reply, settings)
    record(store, settings, [job], "worker")


def open_the_circuit_with_bad_events(db, outbox, drain, receiver):
    receiver.respond = lambda request: 500 if request.webhook_id.startswith("bad") else 200
    outbox.publish_many(NewEvent("a", event_id=f"bad{n}") for n in range(150))
    drain()
    assert "probeAt" in stored(db)
    outbox.publish("a", event_id="good")
    assert drain().succeeded == ()


def test_a_good_event_passes_the_bad_ones_which_do_not_shut_it_out_again(
    db, outbox, drain, receiver, add_endpoint
):
    add_endpoint(keys=["a"])
    add_endpoint("alerts", source="outbox.system")
    open_the_circuit_with_bad_events(db, outbox, drain, receiver)

    assert "good" in probe(db, drain).succeeded
    db.outbox_deliveries.update_many({"failures": 1}, {"$set": {"dueAt": ago(1)}})
    assert len(drain().failed) == 150
    outbox.publish("a", event_id="next")
    assert drain().succeeded == ("next",)
    assert [
        request.json()["type"] for request in receiver.requests if request.path == "/alerts"
    ] == [
        "outbox.endpoint.circuit_opened",
        "outbox.endpoint.recovered",
    ]


@pytest.mark.parametrize("earlier_probes", [0, 1])
def test_good_events_arrive_within_two_probes_though_bad_ones_fell_due_later(
    db, outbox, drain, receiver, add_endpoint, earlier_probes
):
    add_endpoint()
    open_the_circuit_with_bad_events(db, outbox, drain, receiver)
    db.outbox_deliveries.update_many({"failures": 1}, {"$set": {"dueAt": ago(0)}})
    db.outbox_endpoints.update_one({"name": "hook"}, {"$inc": {"failures": earlier_probes}})

    assert "good" in probe(db, drain).succeeded or "good" in probe(db, drain).succeeded


def test_an_endpoint_that_dies_again_with_an_old_backlog_is_still_cut_off(
    db, outbox, drain, receiver, add_endpoint
):
    add_endpoint()
    open_the_circuit_with_bad_events(db, outbox, drain, receiver)
    receiver.respond = lambda request: 200 if request.webhook_id == "good" else 503
    assert probe(db, drain).succeeded == ("good",)
    assert "probeAt" in stored(db)
    assert db.outbox_deliveries.count_documents({"attempts": 0}) > 0


def test_failures_between_successes_are_not_in_a_row(
    db, store, settings, outbox, leader, add_endpoint
):
    add_endpoint()
    outbox.publish_many(NewEvent("a") for _ in range(50))
    leader.run()
    for number, job in enumerate(start_claims(store, settings, leader.outlet.sent, "run")):
        finish(store, settings, job, Outcome.FAILED if number % 2 else Outcome.SUCCEEDED)
    assert (stored(db)["failures"], "probeAt" in stored(db)) == (1, False)


def test_refusals_are_counted_until_a_success(db, outbox, drain, receiver, add_endpoint):
    add_endpoint()
    receiver.respond = lambda request: 400
    outbox.publish_many(NewEvent("a") for _ in range(6))
    drain()
    assert (stored(db)["refusals"], "400" in stored(db)["lastError"]) == (6, True)
    receiver.respond = lambda request: 200
    outbox.publish("a")
    drain()
    assert stored(db).keys().isdisjoint({"refusals", "lastError"})


def test_our_own_faults_add_a_bounded_number_of_attempts(
    db, store, settings, outbox, leader, add_endpoint
):
    add_endpoint()
    outbox.publish("a", event_id="e")
    for number in range(MAX_RECORDED_OWN_FAULTS + 3):
        leader.run()
        (job,) = start_claims(store, settings, leader.outlet.sent[-1:], f"run{number}")
        finish(store, settings, job, Outcome.UNAVAILABLE)
        db.outbox_deliveries.update_one({}, {"$set": {"dueAt": ago(1)}})
    assert db.outbox_attempts.count_documents({}) == MAX_RECORDED_OWN_FAULTS
    assert (delivery(db, "e")["status"], delivery(db, "e").get("failures")) == ("PENDING", None)
