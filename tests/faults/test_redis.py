import socket
import time
from contextlib import contextmanager

import redis

from tests.faults.support import assert_no_flood, paused
from tests.support.waiting import wait_for

QUICK = {"claim_timeout": 5, "request_timeout": 4.5, "broker_timeout": 1}
CANNOT_PUBLISH = "cannot publish to the broker"


def test_two_restarts_under_load_leave_the_same_worker_delivering(site, own_redis, receiver):
    [worker] = site.start(**QUICK, worker_slots=10)
    receiver.respond = lambda request: time.sleep(0.05) or 200
    # The slots of a worker that is not there make ours hold messages that it has not acked.
    site.publish(1)
    site.wait_until_done()
    ours = site.db.outbox_workers.find_one()
    far = ours["expiresAt"].replace(year=ours["expiresAt"].year + 1)
    site.db.outbox_workers.insert_one(ours | {"_id": "absent:1", "slots": 40, "expiresAt": far})
    site.publish(400)
    wait_for(lambda: site.count(status="CLAIMED") > 30)

    for _ in range(2):
        own_redis.kill()
        own_redis.start()
        time.sleep(0.7)

    site.wait_until_done()
    assert worker.running
    assert site.beat.running
    assert_no_flood(worker, outages=2)
    site.assert_each_arrived_once()


def test_workers_wait_out_each_kind_of_outage_and_charge_nothing(site, own_redis):
    """A leader steps down after half a lease of failures, and no tick could then elect another."""
    [worker] = site.start(**QUICK, max_attempts=1, lease_time=300)
    client = redis.Redis.from_url(own_redis.url)

    @contextmanager
    def killed():
        own_redis.kill()
        yield
        own_redis.start()

    @contextmanager
    def out_of_memory():
        client.config_set("maxmemory", 1)
        yield
        client.config_set("maxmemory", 0)

    @contextmanager
    def demoted():
        with socket.socket() as silent_primary:
            silent_primary.bind(("127.0.0.1", 0))
            client.replicaof(*silent_primary.getsockname())
            yield
            client.replicaof("NO", "ONE")

    outages = [killed(), paused(own_redis), out_of_memory(), demoted()]
    for outage in outages:
        site.leader()
        with outage:
            site.publish(20)
            # Claimed, not published, and claimed again, though one failure would be the last.
            wait_for(lambda: site.count(status={"$ne": "DONE"}, attempts={"$gte": 2}))
        site.wait_until_done()

    assert worker.running
    assert site.beat.running
    assert CANNOT_PUBLISH in worker.log
    for process in (worker, site.beat):
        assert_no_flood(process, len(outages))
    site.assert_each_arrived_once()


def test_a_broker_that_refuses_work_is_tried_less_and_less_often(site, own_redis):
    [worker] = site.start(beat=False)
    with redis.Redis.from_url(own_redis.url) as client, socket.socket() as silent_primary:
        silent_primary.bind(("127.0.0.1", 0))
        client.replicaof(*silent_primary.getsockname())
        worker.wait_for_log("cannot take tasks")
        time.sleep(4)
        refusals = client.info("errorstats")["errorstat_READONLY"]["count"]
        assert 1 <= refusals <= 30  # a few commands for each try
        assert worker.log.count("cannot take tasks") == 1

        assert worker.stop() == 0
    assert "Traceback" not in worker.log
