"""The circuit breaker tells a dead endpoint from bad events."""

from outbox import NewEvent
from outbox.delivery.decide import decide
from outbox.delivery.recording import MAX_RECORDED_OWN_FAULTS, record
from outbox.model.reply import Outcome, Reply
from tests.support.dispatching import ago, count, delivery, start_claims
from tests.support.waiting import wait_for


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
    # Probes take the oldest and the newest in turn, by the count of failures. That count depends on
    # how many requests were on the wire when the circuit opened.
    if stored(db)["failures"] % 2:
        assert len(probe(db, drain).failed) == 1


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


def test_a_real_worker_sends_good_events_within_two_probes(
    db, outbox, receiver, add_endpoint, start
):
    add_endpoint(keys=["a"])
    receiver.respond = lambda request: 500 if request.webhook_id.startswith("bad") else 200
    outbox.publish_many(NewEvent("a", event_id=f"bad{n}") for n in range(300))
    start(OUTBOX_RETRY_INITIAL="2", OUTBOX_RETRY_MAX="2")
    wait_for(lambda: "probeAt" in stored(db))
    outbox.publish_many(NewEvent("a", event_id=f"good{n}") for n in range(5))
    # From here on, every request is a probe that could have taken a good event.
    wait_for(lambda: db.outbox_deliveries.count_documents({}) == 305)
    wait_for(lambda: not count(db.outbox_deliveries, "CLAIMED"))
    earlier = len(receiver.requests)

    wait_for(lambda: count(db.outbox_deliveries, "DONE") == 5)
    assert any(one.webhook_id.startswith("good") for one in receiver.requests[: earlier + 2])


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
    for number, job in enumerate(start_claims(store, settings, leader.publisher.sent, "run")):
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
        (job,) = start_claims(store, settings, leader.publisher.sent[-1:], f"run{number}")
        finish(store, settings, job, Outcome.UNAVAILABLE)
        db.outbox_deliveries.update_one({}, {"$set": {"dueAt": ago(1)}})
    assert db.outbox_attempts.count_documents({}) == MAX_RECORDED_OWN_FAULTS
    assert (delivery(db, "e")["status"], delivery(db, "e").get("failures")) == ("PENDING", None)
