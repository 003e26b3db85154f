import time
from signal import SIGTERM

from tests.faults.support import holding, paused
from tests.support.waiting import wait_for

LONG = {"claim_timeout": 300, "request_timeout": 200, "shutdown_timeout": 200}


def test_sigterm_finishes_what_is_in_flight_and_hands_back_the_rest(site, stack, receiver):
    """Claims outlast the test, so recovery cannot be what brings the rest."""
    [first] = site.start(**LONG, worker_slots=5, handlers="tests.faults.slow_handover")
    ours = site.db.outbox_workers.find_one()
    far = ours["expiresAt"].replace(year=ours["expiresAt"].year + 1)
    site.db.outbox_workers.insert_one(ours | {"_id": "absent:1", "slots": 17, "expiresAt": far})
    with holding(receiver):
        site.publish(20)
        receiver.wait_for(5)
        wait_for(lambda: site.count(status="CLAIMED") == 20)
        first.signal(SIGTERM)
        first.wait_for_log("no longer holds the lease")
        assert first.running
    assert first.wait() == 0
    assert site.count(status="DONE") == len(receiver.requests) == 5
    # The worker was full, so it may have returned messages to the broker before it stopped.
    assert site.count(status="CLAIMED") <= site.depth("deliver")

    stack.worker()

    site.assert_each_arrived_once()
    assert site.count(crashes={"$gt": 0}) == 0


def test_a_clean_stop_passes_the_lease_on_with_no_tick_from_beat(site, receiver):
    site.start(workers=2, **LONG, lease_time=300)
    leader = site.leader()
    leader.wait_for_log("elected")  # The lease is stored before its holder begins to poll.
    site.beat.kill()
    wait_for(lambda: site.depth("poll") == 0)
    before = site.lease()

    assert leader.stop() == 0
    site.publish(10)

    site.wait_until_done()
    assert site.lease().fencing_number == before.fencing_number + 1
    site.assert_each_arrived_once()


def test_a_draining_worker_takes_no_more_messages(site, receiver):
    [worker] = site.start(**LONG, lease_time=300)
    with holding(receiver):
        site.publish(1)
        receiver.wait_for(1)
        site.beat.kill()
        wait_for(lambda: site.depth("poll") == 0)
        worker.signal(SIGTERM)
        # All three ticks of the hand-over are left for others.
        wait_for(lambda: site.depth("poll") >= 3, timeout=30)
        assert worker.running
    assert worker.wait() == 0


def test_a_killed_leader_is_replaced_and_its_requests_are_repeated(site, stack, receiver):
    [first] = site.start(claim_timeout=5, request_timeout=4.9, max_attempts=1)
    with holding(receiver):
        site.publish(10)
        receiver.wait_for(10)
        first.kill()
    stack.worker()

    site.wait_until_done()

    assert sorted(request.webhook_id for request in receiver.requests) == sorted(site.published * 2)
    assert site.db.outbox_attempts.count_documents({"interrupted": True}) == 10
    assert site.count(failures={"$gt": 0}) == 0


def test_a_leader_paused_past_its_lease_does_no_harm_when_it_resumes(site):
    site.start(workers=2, claim_timeout=5, request_timeout=4.9)
    site.publish(20)
    site.wait_until_done()
    old, before = site.leader(), site.lease()

    with paused(old):
        site.publish(40)
        site.wait_until_done()
        successor = site.lease()
        finished = list(site.db.outbox_deliveries.find(sort=[("_id", 1)]))
    old.wait_for_log("no longer holds the lease")
    site.publish(20)
    site.wait_until_done()

    assert successor.fencing_number > before.fencing_number
    assert site.lease().owner == successor.owner
    for delivery in finished:
        assert site.count(**{name: delivery[name] for name in ("_id", "attempts", "finishedAt")})
    site.assert_each_arrived_once()


def test_a_request_that_times_out_in_a_paused_worker_is_not_the_endpoints_failure(site, receiver):
    [worker] = site.start(request_timeout=3, max_attempts=1)
    with holding(receiver):
        site.publish(1)
        [request] = receiver.wait_for(1)
        with paused(worker):
            # However late the pause begins, it must be long enough to count as a stall.
            until = max(request.arrived + 3.5, time.monotonic() + 2)
            wait_for(lambda: time.monotonic() > until)
        attempt = wait_for(site.db.outbox_attempts.find_one)

    assert attempt["outcome"] == "unavailable"
    site.wait_until_done()
    assert site.count(failures={"$gt": 0}) == 0
