"""Claims, messages and ticks that wait longer than some timeout."""

import time

import redis

from outbox.celery.transport.options import MAX_WAITING_TICKS
from tests.support.waiting import wait_for


def test_a_backlog_that_outlasts_the_claim_timeout_is_sent_once(site, receiver):
    """The receiver is slow for long enough that claims made at the start would expire twice."""
    site.start(claim_timeout=5, request_timeout=4.9, worker_slots=2)
    receiver.respond = lambda request: time.sleep(len(receiver.requests) <= 24) or 200
    site.publish(200)
    depths = []

    wait_for(lambda: depths.append(site.depth("deliver")) or site.count(status="DONE") == 200, 180)

    assert site.db.outbox_pulses.find_one({"_id": "default:recover"})
    assert max(depths) <= 4
    assert receiver.peak["/"] == 2
    site.assert_each_arrived_once()


def test_a_retry_delay_past_the_visibility_timeout_gives_one_retry(site, stack, receiver):
    (stack.folder / "short_visibility.py").write_text(
        "broker_transport_options = {'visibility_timeout': 1, 'unacked_restore_interval': 0.2}"
    )
    stack.env["CELERY_CONFIG_MODULE"] = "short_visibility"
    stack.env["PYTHONPATH"] = f"{stack.environment()['PYTHONPATH']}:{stack.folder}"
    [worker] = site.start(retry_initial=4, retry_max=4)
    receiver.respond = lambda request: 500 if len(receiver.requests) == 1 else 200
    site.publish(1)

    wait_for(lambda: site.count(status="PENDING", failures=1))
    assert site.depth("deliver") == 0
    site.wait_until_done()

    assert worker.stop() == 0
    first, second = receiver.requests
    assert second.arrived - first.arrived > 3


def test_ticks_do_not_pile_up_while_no_worker_runs(site, stack, own_redis):
    """Beat sends as many ticks here as it would in five minutes by default."""
    site.start(workers=0, poll_interval=0.01, recovery_interval=0.05)
    site.publish(50)

    def ticks():
        return client.info("commandstats").get("cmdstat_lpush", {}).get("calls", 0)

    with redis.Redis.from_url(own_redis.url) as client:
        wait_for(lambda: ticks() >= 360)
    site.beat.kill()
    assert site.depth("poll") <= MAX_WAITING_TICKS + 1
    assert site.depth("recover") <= MAX_WAITING_TICKS + 1

    # With beat gone, nothing would bring back a lease that a stall had cost the worker.
    stack.worker(OUTBOX_POLL_INTERVAL=0.2, OUTBOX_LEASE_TIME=300)

    wait_for(lambda: site.depth("poll") == 0)
    site.assert_each_arrived_once()
    assert site.depth("poll") <= 3  # those of the hand-over
