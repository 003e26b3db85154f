"""Tenants take turns in routing, in claiming and in the workers' slots."""

import itertools
from collections import Counter

import pytest
from bson import Code, ObjectId

from outbox import NewEvent
from outbox.dispatch import delivery_queue, routing
from outbox.dispatch.commands import Find, Route
from outbox.dispatch.dispatcher import Dispatcher
from outbox.dispatch.event_queue import EventQueue
from outbox.dispatch.partitions import Partition
from outbox.model.names import partition_of
from outbox.store.events.candidates import Candidate, Found
from outbox.store.events.states import EventClaim
from outbox.store.monitoring.workers import Capacity
from tests.support.dispatching import Leader, RecordingPublisher, ago, claim_events, count

MIB = 1024 * 1024


@pytest.fixture
def add(admin):
    def add(tenant, name="hook", **options):
        admin.for_tenant(tenant).endpoints.add(name, "http://127.0.0.1:9/", keys="#", **options)

    return add


def insert(db, tenant, number, **fields):
    db.outbox_events.insert_many(
        {"routingKey": "a", "tenant": tenant} | fields for _ in range(number)
    )


def rounds(db):
    """Count each tenant's events in each round of routing."""
    by_round = {}
    for row in db.outbox_events.find({"outbox": {"$exists": True}}):
        key = (row["outbox"]["receivedAt"], row["outbox"]["origin"])
        by_round.setdefault(key, Counter())[str(row["tenant"])] += 1
    return [by_round[key] for key in sorted(by_round)]


def by_tenant(collection, status):
    return Counter(str(row["tenant"]) for row in collection.find({"status": status}))


@pytest.mark.parametrize("noisy", ["a", "z", ObjectId()], ids=["first", "last", "an ObjectId"])
def test_a_tenant_with_few_events_does_not_wait_for_a_backlog(db, add, leader, noisy):
    add(str(noisy))
    add("quiet")
    insert(db, noisy, 200)
    insert(db, "quiet", 1)
    leader.run_to_the_end(batch_size=10)
    assert any("quiet" in one for one in rounds(db)[:3])
    assert by_tenant(db.outbox_events, "ROUTED") == {"quiet": 1, str(noisy): 200}


def test_a_tenant_whose_keys_are_slow_to_match_ends_its_turn_early(db, add, leader, monkeypatch):
    add("slow")
    insert(db, "slow", 3)
    monkeypatch.setattr(routing.time, "thread_time", itertools.count().__next__)
    leader.run_to_the_end()
    revisions = [row["outbox"]["revision"] for row in db.outbox_events.find(sort=[("_id", 1)])]
    assert revisions == [1, 2, 3]  # Each round routed one, and gave the others back.


def test_tenants_with_backlogs_are_routed_in_turn(db, leader):
    for tenant in "abc":
        insert(db, tenant, 100)
    leader.run(batch_size=10)
    routed = sum(rounds(db)[:15], Counter())
    assert len(routed) == 3
    assert max(routed.values()) - min(routed.values()) <= 20


def test_more_small_tenants_than_a_batch_holds_all_get_their_turn(db, leader):
    tenants = [f"t{number:02}" for number in range(30)]
    for tenant in tenants:
        insert(db, tenant, 12)
    leader.run(batch_size=10)
    assert sum(rounds(db)[:40], Counter()).keys() == set(tenants)


def test_the_backlogs_of_other_partitions_hide_no_tenant(db, store, settings):
    names = [f"t{number:02}" for number in range(60)]
    foreign = [name for name in names if partition_of(name, 2)][:15]
    last = max(name for name in names if not partition_of(name, 2))
    for tenant in foreign:
        insert(db, tenant, 10)
    insert(db, last, 1)
    Leader(store, settings, partition=Partition(0, 2)).run(batch_size=10)
    assert by_tenant(db.outbox_events, "UNROUTED") == {last: 1}


def test_a_full_batch_of_tenants_stored_as_javascript_stops_nothing(db, drain):
    insert(db, Code("x"), 4)
    drain(batch_size=2)
    assert count(db.outbox_events, "UNROUTED") == 4


def test_a_tenant_whose_search_is_slow_rests_alone():
    def search(queue, now):
        finds = [one for one in queue.plan(now, set(), {}, {}) if isinstance(one, Find)]
        return [one.tenant for find in finds for one in find.searches]

    queue = EventQueue(10, Partition())
    [[[everyone]]] = queue.plan(0, set(), {}, {})
    events = [Candidate.of({"_id": n, "tenant": "slow", "size": 1}) for n in range(2)]
    queue.found(everyone, Found(events, False, (), seconds=0.5), now=0)
    assert isinstance(*queue.plan(0, set(), {}, {}), Route)
    queue.poll()
    assert search(queue, 1) == [None]
    assert search(queue, 6) == ["slow"]


def test_paused_endpoints_do_not_hide_those_behind_them(db, admin, add, leader, monkeypatch):
    monkeypatch.setattr(delivery_queue, "_LANES_IN_A_FETCH", 2)
    for number in range(8):
        add("a", f"hook{number}")
        admin.for_tenant("a").endpoints.pause(f"hook{number}")
    insert(db, "a", 1)
    leader.run()
    last = max(db.outbox_endpoints.distinct("_id"))
    db.outbox_endpoints.update_one({"_id": last}, {"$set": {"state": "active"}})
    assert len(leader.run().claims) == 1


def test_a_tenant_that_holds_few_may_take_a_large_delivery_from_the_reserve(db, add, leader):
    for tenant, number, size in (("a", 1000, 1), ("b", 1, 1), ("b", 1, MIB)):
        if size == 1:
            add(tenant, max_concurrency=1000)
        insert(db, tenant, number, payload=bytes(size))
        leader.run()
    assert by_tenant(db.outbox_deliveries, "CLAIMED") == {"a": 900, "b": 2}


def test_a_round_reads_a_bounded_number_of_bytes(db, leader):
    insert(db, "a", 20, payload=bytes(MIB))
    insert(db, "b", 1)
    leader.run()
    assert "b" in rounds(db)[0]
    assert max(one["a"] for one in rounds(db)) <= 8


def test_one_key_of_two_tenants_is_two_keys(db, store, add, drain, outbox):
    add("b")
    outbox.publish("a", tenant="a", ordering_key="k")
    claim_events(store, EventClaim("0" * 24, ago(0), ago(-60)), 1)
    outbox.publish("a", tenant="b", ordering_key="k")
    drain()
    assert by_tenant(db.outbox_events, "ROUTED") == {"b": 1}


def test_one_key_keeps_its_order_across_the_spellings_of_a_tenant(
    db, drain, receiver, add_endpoint
):
    add_endpoint()
    spellings = [{}, {"tenant": "default"}, {"tenant": ""}]
    db.outbox_events.insert_many(
        {"_id": n, "routingKey": "a", "orderingKey": "k"} | spellings[n % 3] for n in range(30)
    )
    drain(batch_size=4)
    assert [int(request.webhook_id) for request in receiver.requests] == list(range(30))


def test_slots_stay_in_reserve_for_tenants_that_hold_few(db, add, leader):
    leader.capacity = Capacity(200)
    for tenant in "abcd":
        add(tenant, max_concurrency=10_000)
        insert(db, tenant, 300)
        leader.run()
    assert by_tenant(db.outbox_deliveries, "CLAIMED") == {"a": 180, "b": 2, "c": 2, "d": 1}


def test_freed_slots_go_to_the_tenant_that_holds_least(db, add, leader):
    leader.capacity = Capacity(200)
    for tenant, endpoints in (("a", 20), ("b", 1)):
        for number in range(endpoints):
            add(tenant, f"hook{number}", max_concurrency=200)
        insert(db, tenant, 200 // endpoints + 20)
        leader.run()
    ended = db.outbox_deliveries.distinct("_id", {"tenant": "a", "status": "CLAIMED"})[:50]
    db.outbox_deliveries.delete_many({"_id": {"$in": ended}})
    leader.run()
    claimed = by_tenant(db.outbox_deliveries, "CLAIMED")
    assert claimed.total() == 180
    assert claimed["b"] >= 49  # Its next events were being read while one slot was free.


def test_a_large_delivery_takes_slots_by_its_size(db, add, leader):
    add("a")
    insert(db, "a", 30, payload=bytes(100_000))
    leader.run(worker_bytes=MIB)
    assert count(db.outbox_deliveries, "CLAIMED") == 9  # 96 slots each, of the 900 that it may take


def test_a_raised_rate_limit_holds_at_once(admin, settings, store, outbox, add_endpoint):
    add_endpoint(rate_limit=0.001)
    outbox.publish_many(NewEvent("a") for _ in range(5))
    publisher, settings = RecordingPublisher(), settings.changed(poll_interval=0.05)

    def all_are_sent():
        if len(publisher.sent) == 1:
            admin.endpoints.update("hook", rate_limit=1000)
        return len(publisher.sent) == 5

    Dispatcher(store, settings, publisher, lambda: Capacity(10), Partition()).run(
        until=all_are_sent
    )
    assert len(publisher.sent) == 5


def test_each_poller_routes_and_claims_for_its_own_tenants(db, store, settings, add):
    tenants = "abcdefgh"
    for tenant in tenants:
        add(tenant)
        insert(db, tenant, 12)
    for slot in range(3):
        poller = Leader(store, settings, partition=Partition(slot, 3))
        poller.run(batch_size=10)
        served = {tenant: 12 for tenant in tenants if partition_of(tenant, 3) <= slot}
        assert by_tenant(db.outbox_deliveries, "CLAIMED") == served


def test_one_poller_claims_for_an_endpoint_of_every_tenant(db, store, settings, add):
    add("a", max_concurrency=3)
    db.outbox_endpoints.update_one({}, {"$set": {"tenant": "*"}})
    db.outbox_bindings.update_one({}, {"$set": {"tenant": "*"}})
    for tenant in "abcdefgh":
        insert(db, tenant, 1)
    pollers = [Leader(store, settings, partition=Partition(slot, 3)) for slot in range(3)]
    for poller in pollers * 2:
        poller.run()
    assert db.outbox_deliveries.count_documents({}) == 8
    assert {
        slot: len(one.publisher.sent) for slot, one in enumerate(pollers) if one.publisher.sent
    } == {partition_of("*", 3): 3}
