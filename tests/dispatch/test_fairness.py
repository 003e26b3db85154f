"""Tenants take turns in routing, in claiming and in the workers' slots."""

from collections import Counter

import pytest
from bson import Code, ObjectId
from outbox.dispatch.context import Context
from outbox.dispatch.tenant_turns import Partition

from outbox import NewEvent
from outbox.dispatch import endpoint_turns, route_pass, tenant_turns
from outbox.model.names import partition_of
from outbox.store.events.states import EventClaim
from outbox.store.monitoring.workers import Capacity
from tests.support.dispatching import Leader, ago, claim_events, count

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


def by_tenant(collection, status):
    return Counter(str(row["tenant"]) for row in collection.find({"status": status}))


@pytest.mark.parametrize("noisy", ["a", "z", ObjectId()], ids=["first", "last", "an ObjectId"])
def test_a_tenant_with_few_events_is_routed_in_the_next_pass(db, add, leader, outbox, noisy):
    add(str(noisy))
    add("quiet")
    insert(db, noisy, 200)
    leader.run(batch_size=10)
    for number in range(1, 4):
        outbox.publish("a", tenant="quiet")
        leader.run(batch_size=10)
        assert by_tenant(db.outbox_events, "ROUTED") == {
            "quiet": number,
            str(noisy): 10 + 9 * number,
        }


@pytest.mark.parametrize("backlog", [200, 19], ids=["a full turn", "the last turn"])
def test_a_quiet_tenants_task_is_sent_before_a_backlogs_turn_is_written(
    db, add, leader, outbox, backlog
):
    add("noisy", max_concurrency=1)
    add("quiet")
    insert(db, "noisy", backlog)
    leader.run(batch_size=10)
    outbox.publish("a", tenant="quiet")
    publish, stored = leader.outlet.publish, []

    def note_what_is_stored(claims):
        stored.extend(db.outbox_deliveries.count_documents({"tenant": "noisy"}) for _ in claims)
        return publish(claims)

    leader.outlet.publish = note_what_is_stored
    leader.run(batch_size=10)
    assert stored == [10]
    assert db.outbox_deliveries.count_documents({"tenant": "noisy"}) == 19


def test_quiet_tenants_and_a_backlog_share_one_batch_of_claims(db, add, leader, store):
    for name in "abc":
        add("noisy", name)
        add("quiet", name)
    leader.run()
    insert(db, "noisy", 200)
    insert(db, "quiet", 2)
    leader.state.tenant_turns.shorten("noisy", 10)

    settings = leader.settings.changed(batch_size=10)
    route_pass.route_pending(Context(store, leader.outlet, store.clock, settings, leader.state))

    assert by_tenant(db.outbox_deliveries, "CLAIMED") == {"quiet": 6, "noisy": 4}


@pytest.mark.parametrize("quiet", ["a", "m", "z"])
def test_backlogs_that_come_and_go_cost_a_quiet_tenant_no_pass(db, leader, quiet):
    for number in range(1, 7):
        for busy in ("b", "y"):
            insert(db, busy, 60)
        insert(db, quiet, 1)
        leader.run(batch_size=100)
        assert by_tenant(db.outbox_events, "UNROUTED")[quiet] == number


def test_tenants_with_backlogs_are_routed_in_turn(db, add, leader):
    for tenant in "abc":
        add(tenant)
        insert(db, tenant, 100)
    for _ in range(9):
        leader.run(batch_size=10)
    routed = by_tenant(db.outbox_events, "ROUTED")
    assert (routed.total(), len(routed)) == (90, 3)
    assert max(routed.values()) - min(routed.values()) <= 20


def test_more_small_tenants_than_a_batch_holds_all_get_their_turn(db, leader):
    tenants = [f"t{number:02}" for number in range(30)]
    for _ in tenants:  # Each pass gets past at least one tenant, however fast they publish.
        for tenant in tenants:
            insert(db, tenant, 1)
        leader.run(batch_size=10)
    assert by_tenant(db.outbox_events, "UNROUTED").keys() == set(tenants)


def test_the_backlogs_of_other_partitions_hide_no_tenant(db, store, settings, monkeypatch):
    monkeypatch.setattr(tenant_turns, "_FOREIGN_FOR", 0)
    names = [f"t{number:02}" for number in range(60)]
    foreign = [name for name in names if partition_of(name, 2)][:15]
    last = max(name for name in names if not partition_of(name, 2))
    for tenant in foreign:
        insert(db, tenant, 10)
    insert(db, last, 1)
    poller = Leader(store, settings, partition=Partition(0, 2))
    for _ in range(2):
        poller.run(batch_size=10)
    assert by_tenant(db.outbox_events, "UNROUTED") == {last: 1}


def test_a_full_batch_of_tenants_stored_as_javascript_stops_nothing(db, drain):
    insert(db, Code("x"), 4)
    drain(batch_size=2)
    assert count(db.outbox_events, "UNROUTED") == 4


def test_a_tenant_rests_while_its_blocked_key_makes_the_search_slow(
    db, store, settings, leader, monkeypatch
):
    monkeypatch.setattr(route_pass, "_SLOW_SEARCH", 0)
    monkeypatch.setattr(route_pass, "_REST_FOR_SEARCHES", 10**9)
    settings = settings.changed(poll_interval=100, lease_time=200)
    context = Context(store, leader.outlet, store.clock, settings, leader.state, is_shared=True)
    insert(db, "a", 3, orderingKey="k")
    claim_events(store, EventClaim("0" * 24, ago(0), ago(-60)), 1)
    for _ in range(2):
        route_pass.route_pending(context)
    insert(db, "a", 1)
    insert(db, "b", 1)
    route_pass.route_pending(context)
    assert by_tenant(db.outbox_events, "UNROUTED") == {"b": 1}


def test_paused_endpoints_do_not_hide_those_behind_them(db, admin, add, leader, monkeypatch):
    monkeypatch.setattr(endpoint_turns, "MAX_ENDPOINTS", 1)  # A pass then looks at five.
    for number in range(8):
        add("a", f"hook{number}")
        admin.for_tenant("a").endpoints.pause(f"hook{number}")
    insert(db, "a", 1)
    leader.run()
    turns = leader.state.endpoint_turns
    *_, last = turns._tenants["a"]
    db.outbox_endpoints.update_one({"_id": last}, {"$set": {"state": "active"}})
    for _ in range(2):
        turns.resting.clear()  # A tick has passed.
        leader.run()
    assert count(db.outbox_deliveries, "CLAIMED") == 1


def test_a_tenant_that_holds_few_may_take_a_large_delivery_from_the_reserve(db, add, leader):
    for tenant, number, size in (("a", 1000, 1), ("b", 1, 1), ("b", 1, MIB)):
        if size == 1:
            add(tenant, max_concurrency=1000)
        insert(db, tenant, number, payload=bytes(size))
        while leader.run().more:
            pass
    assert by_tenant(db.outbox_deliveries, "CLAIMED") == {"a": 900, "b": 2}


def test_a_pass_reads_a_bounded_number_of_bytes_for_each_tenant(db, add, leader):
    add("a")
    add("b")
    insert(db, "a", 12, payload=bytes(MIB))
    insert(db, "b", 1)
    assert leader.run().more
    assert by_tenant(db.outbox_events, "ROUTED") == {"a": 4, "b": 1}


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
    leader.state.budget.capacity = Capacity(200)
    for tenant in "abcd":
        add(tenant, max_concurrency=10_000)
        insert(db, tenant, 300)
        while leader.run().more:
            pass
    assert by_tenant(db.outbox_deliveries, "CLAIMED") == {"a": 180, "b": 2, "c": 2, "d": 1}


def test_freed_slots_go_to_the_tenant_that_holds_least(db, add, leader):
    leader.state.budget.capacity = Capacity(200)
    for tenant, endpoints in (("a", 20), ("b", 1)):
        for number in range(endpoints):
            add(tenant, f"hook{number}", max_concurrency=200)
        insert(db, tenant, 200 // endpoints + 20)
        while leader.run().more:
            pass
    ended = db.outbox_deliveries.distinct("_id", {"tenant": "a", "status": "CLAIMED"})[:50]
    db.outbox_deliveries.delete_many({"_id": {"$in": ended}})
    leader.run()
    assert by_tenant(db.outbox_deliveries, "CLAIMED") == {"a": 130, "b": 50}


def test_a_large_delivery_takes_slots_by_its_size(db, add, leader):
    add("a")
    insert(db, "a", 30, payload=bytes(100_000))
    while leader.run(worker_bytes=MIB).more:
        pass
    assert count(db.outbox_deliveries, "CLAIMED") == 9  # 96 slots each, of the 900 that it may take


def test_a_raised_rate_limit_holds_at_once(admin, outbox, add_endpoint, leader):
    add_endpoint(rate_limit=0.001)
    outbox.publish_many(NewEvent("a") for _ in range(5))
    assert (leader.run().claimed, leader.run().claimed) == (1, 0)
    admin.endpoints.update("hook", rate_limit=1000)
    leader.state.endpoint_turns.resting.clear()  # A tick has passed.
    assert leader.run().claimed == 4


def test_each_poller_routes_and_claims_for_its_own_tenants(db, store, settings, add):
    tenants = "abcdefgh"
    for tenant in tenants:
        add(tenant)
        insert(db, tenant, 12)
    for slot in range(3):
        poller = Leader(store, settings, partition=Partition(slot, 3))
        while poller.run(batch_size=10).more:
            pass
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
    assert {slot: len(one.outlet.sent) for slot, one in enumerate(pollers) if one.outlet.sent} == {
        partition_of("*", 3): 3
    }
