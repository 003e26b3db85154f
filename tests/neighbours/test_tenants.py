"""Whatever one tenant does, a bystander's event does not wait behind it."""

import pytest

from benchmarks import neighbours
from benchmarks.neighbours import KEY, Bystander, frozen
from tests.support.waiting import wait_for

# No request times out during a test, so no slot comes free unless the receiver answers.
PATIENT = {"request_timeout": 600, "claim_timeout": 700, "mongo_timeout": 20, "lease_time": 30}


@pytest.fixture(scope="module")
def site(rig):
    with rig.site(poll_interval=0.2, **PATIENT) as site:
        site.start(workers=1)
        yield site


@pytest.fixture
def noisy(site):
    """Name a tenant, whose backlog is thrown away after the test."""
    tenant = neighbours.new_tenant("noisy")
    site.rig.ask_receiver("reset")
    yield tenant
    db, its = site.db, {"tenant": tenant}

    def quiet():
        db.outbox_deliveries.delete_many(its | {"status": "PENDING"})
        site.rig.ask_receiver("release")
        return not db.outbox_deliveries.find_one(its | {"status": "CLAIMED"})

    db.outbox_events.delete_many(its)
    wait_for(quiet)


def arrivals(bystander):
    wait_for(lambda: len(bystander.arrivals()) == len(bystander.published))
    return bystander.arrivals()


def assert_goes_first(site, bystander, noisy, *, before):
    [(event_id, (_, arrived_earlier))] = arrivals(bystander).items()
    taken_at = site.db.outbox_events.find_one({"eventId": event_id})["outbox"]["receivedAt"]
    taken_earlier = {"tenant": noisy, "outbox.receivedAt": {"$lt": taken_at}}
    assert site.db.outbox_events.count_documents(taken_earlier) < before
    assert arrived_earlier < before
    wait_for(lambda: site.rig.ask_receiver(f"arrivals/{noisy}"))


def test_an_event_overtakes_another_tenants_fan_out(site, noisy):
    bystander = Bystander(site)
    with frozen(site):
        neighbours.fan_out(site, noisy, events=26, endpoints=200)
        bystander.publish()

    assert_goes_first(site, bystander, noisy, before=2000)
    mine = site.db.outbox_deliveries.find_one({"tenant": bystander.tenant})
    made_earlier = {"tenant": noisy, "createdAt": {"$lt": mine["createdAt"]}}
    assert site.db.outbox_deliveries.count_documents(made_earlier) < 5000


def test_requests_that_hang_leave_slots_for_another_tenant(site, noisy):
    bystander, slots = Bystander(site), site.settings.worker_slots
    neighbours.hanging_endpoints(site, noisy, events=slots + 100, endpoints=22)
    wait_for(lambda: site.db.outbox_deliveries.count_documents({"tenant": noisy}) == slots + 100)
    neighbours.wait_for_requests(site, "in_flight", 0.7 * slots)

    for _ in range(3):
        bystander.publish()
        arrivals(bystander)

    assert not site.db.outbox_deliveries.find_one({"tenant": noisy, "status": "DONE"})
    assert site.rig.ask_receiver("count")["peak"] <= slots


@pytest.mark.parametrize("delete", [False, True])
def test_an_event_that_a_transaction_holds_delays_no_other_and_is_logged(site, noisy, delete):
    bystanders = [Bystander(site), Bystander(site, ordering_key=KEY)]
    events, [worker] = site.db.outbox_events, site.workers

    with neighbours.held_by_a_transaction(site, noisy, delete=delete) as held:
        for bystander in bystanders * 10:
            bystander.publish()
        assert sorted(arrivals(bystanders[0])) == sorted(bystanders[0].published)
        assert list(arrivals(bystanders[1])) == list(bystanders[1].published)
        done = {"tenant": {"$in": [one.tenant for one in bystanders]}, "status": "DONE"}
        wait_for(lambda: events.count_documents(done) == 20)
        names = (held["eventId"], str(held["_id"]))
        wait_for(lambda: any(name in worker.log for name in names), message="the event in the log")

    # The commit went through, so the transaction had been open all along.
    wait_for(lambda: not events.find_one({"_id": held["_id"], "status": {"$ne": "DONE"}}))
    assert events.count_documents({"_id": held["_id"], "note": "seen"}) == (not delete)


def test_an_event_that_is_stuck_in_routing_holds_its_key_in_its_own_tenant_alone(site, noisy):
    bystander = Bystander(site, ordering_key=KEY)
    neighbours.stuck_in_routing(site, noisy)

    for _ in range(3):
        bystander.publish()

    assert list(arrivals(bystander)) == list(bystander.published)
    assert site.rig.ask_receiver(f"arrivals/{noisy}") == {}


def test_large_events_fit_into_a_workers_memory(site):
    assert neighbours.peak_memory(site, events=320) < 400
