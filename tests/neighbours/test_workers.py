"""A worker that cannot do the job steps aside and says so, and the others do all the work."""

import pytest

from benchmarks import neighbours
from benchmarks.neighbours import HANDLERS, KEY, Bystander
from chaos.stored import WRONG_KEY
from tests.support.forks import ForkedProcess
from tests.support.waiting import wait_for

# No claim expires and no retry falls due during a test, so neither can make up for a sick worker.
SETTINGS = {"claim_timeout": 600, "retry_initial": 600, "poll_interval": 0.2, "lease_time": 5}
UNFIT = "WARNING/outbox.delivery.readiness"


@pytest.fixture
def site(rig, monkeypatch):
    monkeypatch.setattr("benchmarks.rig.Process", ForkedProcess)
    with rig.site(**SETTINGS) as site:
        yield site


def deliver(bystander, count):
    for _ in range(count):
        bystander.publish()
    wanted = len(bystander.published)
    wait_for(
        lambda: len(bystander.arrivals()) == wanted,
        message=lambda: f"{wanted} arrivals ({len(bystander.arrivals())})",
    )


def heartbeat(site, worker):
    return site.db.outbox_workers.find_one({"_id": {"$regex": f":{worker.pid}$"}})


def assert_named_by_doctor(site, *workers):
    doctor = site.run("-m", "outbox", "doctor", env={"COLUMNS": "1000"})
    assert doctor.wait() != 0
    for worker in workers:
        assert f":{worker.pid}" in doctor.log


def test_a_worker_that_silently_loses_mongodb_holds_up_nothing_leader_or_not(site):
    relays, bystander = neighbours.start_with_links(site), Bystander(site)
    [leader] = wait_for(site.pollers)
    [follower] = set(site.workers) - {leader}

    relays[follower].cut()
    deliver(bystander, 40)
    follower.wait_for_log("WARNING")
    relays[follower].mend()
    mine = {"worker": {"$regex": f":{follower.pid}$"}}
    wait_for(lambda: deliver(bystander, 4) or site.db.outbox_attempts.find_one(mine))
    wait_for(lambda: not site.db.outbox_events.find_one({"status": {"$ne": "DONE"}}))

    [leader] = wait_for(site.pollers)
    relays[leader].cut()
    deliver(bystander, 40)

    assert site.pollers() != [leader]
    assert site.rig.ask_receiver("count")["requests"] == len(bystander.published)
    wait_for(lambda: heartbeat(site, leader)["expiresAt"] < site.db.command("hello")["localTime"])
    assert_named_by_doctor(site, leader)


def test_workers_with_the_wrong_key_or_without_a_handler_hold_up_nothing(site):
    wrong_key = site.add_worker(secret_key=WRONG_KEY, handlers=HANDLERS)
    no_handler = site.add_worker()
    site.start(workers=1, handlers=HANDLERS)

    for routing_key, sick in (("quiet", wrong_key), ("handled", no_handler)):
        bystander = Bystander(site, routing_key, ordering_key=KEY)
        deliver(bystander, 40)
        # One message can carry a whole line, so the sick worker may have got none yet.
        wait_for(lambda b=bystander, sick=sick: deliver(b, 1) or UNFIT in sick.log)
        assert list(bystander.arrivals()) == list(bystander.published)
        wait_for(lambda sick=sick: heartbeat(site, sick).get("problem"))

    assert not heartbeat(site, site.workers[-1]).get("problem")
    assert not site.db.outbox_deliveries.find_one({"failures": {"$gt": 0}})
    assert_named_by_doctor(site, wrong_key, no_handler)
