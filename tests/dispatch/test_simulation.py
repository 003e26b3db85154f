"""Seeded histories of the scheduler. To repeat one, call its function with the seed that failed."""

from collections import defaultdict
from math import inf

import pytest

from outbox.dispatch.delivery_queue import DeliveryQueue
from outbox.dispatch.event_queue import EventQueue
from outbox.dispatch.room import Room
from outbox.dispatch.scheduler import Scheduler
from outbox.dispatch.turns import Turns
from outbox.model.endpoint import State
from tests.dispatch.simulation import Simulation

LANES = [(tenant, key) for tenant in "abc" for key in "xyz"]
LARGE = 300_000


def random_world(seed, faults):
    """Some endpoints serve one tenant, and some serve all."""
    world = Simulation(seed, batch=(4, 20, 500)[seed % 3], slots=(20, 100)[seed % 2], faults=faults)
    pick = world.random
    for _ in range(pick.randint(1, 5)):
        tenant = pick.choice("abc*")
        world.add_endpoint(
            tenant,
            pick.sample([lane for lane in LANES if tenant in ("*", lane[0])], pick.randint(1, 3)),
            seconds=pick.choice([0.002, 0.02, 0.3]),
            max_concurrency=pick.choice([1, 2, 5, 50]),
            rate_limit=pick.choice([None, None, 5, 40]),
        )
    return world


def publish_a_burst(world):
    pick = world.random
    lane = pick.choice([*(lane for lane, ids in world.store.bindings.items() if ids), LANES[0]])
    options = {"ordering_key": pick.choice([None, None, None, "k"])}
    options["size"] = pick.choice([100, 100, 100, LARGE])
    for _ in range(pick.choice([1, 1, 3, 20])):
        world.publish(*lane, **options)


def play(world, *steps):
    for _ in range(8):
        publish_a_burst(world)
        if world.has_leader:
            world.random.choice(steps)()
        world.run(world.random.choice([0, 0.005, 0.05, 0.5, 2.5]))


def faults_of_every_kind(seed):
    """Caps, slots and rates hold throughout, and all is delivered once the faults stop."""
    world = random_world(seed, faults=(0.02, 0.1)[seed % 5 > 2])
    pick, ids = world.random, list(world.store.endpoints)
    play(
        world,
        world.crash_leader,
        world.step_down,
        lambda: world.change(pick.choice(ids), state=pick.choice([State.PAUSED, State.ACTIVE])),
        lambda: world.publish(*pick.choice(LANES), has_slow_filter=True),
        lambda: world.publish(*pick.choice(LANES), not_before=world.now + 3),
        lambda: None,
    )
    world.come_to_rest(120)


def pauses_and_handovers(seed):
    """Without a fault, a closed endpoint soon gets nothing, and nothing is left to recovery."""
    world = random_world(seed, faults=0)
    pick, ids = world.random, list(world.store.endpoints)
    play(
        world,
        world.step_down,
        lambda: world.change(pick.choice(ids), state=pick.choice([State.PAUSED, State.ACTIVE])),
        lambda: world.hold(pick.choice(ids), 4),
        lambda: world.publish(*pick.choice(LANES), has_slow_filter=True),
    )
    world.come_to_rest(120)
    assert not world.recovered, "a claim was left to recovery"


def calm(seed):
    """Without a fault, each lane's deliveries are sent once, and the longest due goes first."""
    world = random_world(seed, faults=0)
    play(world, lambda: None)
    world.come_to_rest(120)
    sent = defaultdict(list)
    for one in world.claimed:
        sent[one.lane, one.line].append((one.due, one.event.number))
    for turns in sent.values():
        assert turns == sorted({*turns}), "deliveries went out of order"


def a_hand_back(seed):
    """What a stopping worker hands back goes before the rest of its endpoint's backlog."""
    world = Simulation(seed)
    world.add_endpoint("a", [("a", "x")], seconds=0.5, max_concurrency=4)
    for _ in range(60):
        world.publish("a", "x", announce=False)
    world.run(world.random.uniform(0, 4))
    world.is_worker_stopping = True
    assert world.run(2, lambda: not world.is_worker_stopping)
    first, before = world.handed_back[0], len(world.claimed)

    assert world.run(30, lambda: first in world.claimed[before:])

    assert world.claimed[before:].index(first) <= 4, "a delivery lost its place"


def a_quiet_lane_beside_backlogs(seed):
    """The backlog is another tenant's, its own tenant's, or that of an endpoint for all tenants."""
    world = Simulation(seed, batch=(10, 20, 50)[seed % 3], slots=(100, 200)[seed % 2])
    pick, kind = world.random, ("tenant", "key", "shared")[seed // 6 % 3]
    quiet = ("b" if kind == "key" else pick.choice("ac"), pick.choice("az"))
    busy = [("b", key) for key in "uvw"[: pick.randint(1, 3)]]
    if kind == "shared":
        world.add_endpoint("*", [*busy, quiet], seconds=0.1, max_concurrency=pick.choice([1, 5]))
    else:
        world.add_endpoint(quiet[0], [quiet])
        for lane in busy * pick.randint(1, 2):
            world.add_endpoint("b", [lane], seconds=pick.choice([0.3, 3]), max_concurrency=200)
    size = pick.choice([100, 100, LARGE])
    for number in range(300):
        world.publish(*busy[number % len(busy)], size=size, announce=False)
    world.run(pick.choice([0, 0.1, 0.5, 2.5]))

    event, before = world.publish(*quiet, announce=pick.random() < 0.5), len(world.claimed)
    world.poll()  # In a flood of inserts, the watcher announces none.

    def is_sent():
        return any(one.event is event for one in world.claimed[before:])

    assert world.run(0.5, is_sent), "a quiet event waited behind a backlog"


def a_quiet_tenant_beside_slow_rounds(seed):
    """MongoDB is so overloaded that a busy tenant's round of routing takes seconds."""
    world = Simulation(seed, batch=100)
    world.seconds_to_route, pick = 0.03, world.random
    world.add_endpoint("a", [("a", "x")])
    world.add_endpoint("b", [("b", "x"), ("b", "y")])
    world.run(0.1)
    for _ in range(300):
        world.publish("b", pick.choice("xy"), announce=seed % 2)
    world.poll()
    world.run(pick.uniform(0.5, 4))

    event = world.publish("a", "x", announce=pick.random() < 0.5)
    world.poll()

    def is_sent():
        return any(one.event is event for one in world.claimed)

    assert world.run(0.3, is_sent), "a quiet event waited for a busy tenant's round"


def a_quiet_tenant_beside_slow_claims(seed):
    """The quiet event waits for the claims under way and for its own, and is never stored first."""
    world = Simulation(seed, batch=100)
    world.seconds_to_claim = 0.05
    world.add_endpoint("a", [("a", "x")])
    world.add_endpoint("b", [("b", "x")], max_concurrency=500)
    for _ in range(400):
        world.publish("b", "x", not_before=world.now + 1)
    world.run(world.random.uniform(1.5, 4))

    event = world.publish("a", "x")

    def is_sent():
        return any(one.event is event for one in world.claimed)

    assert world.run(2.7, is_sent), "a quiet event waited for more than two rounds of claims"


def a_backlog_to_quick_endpoints(seed):
    """Hints keep the endpoints busy. With ticks alone, this would take ten seconds or more."""
    world = Simulation(seed, batch=(10, 500)[seed % 2])
    ordering_key = (None, None, "k")[seed % 3]
    world.add_endpoint("a", [("a", "x")], max_concurrency=4)
    for _ in range(60):
        world.publish("a", "x", ordering_key)
    world.come_to_rest(3)


HISTORIES = [
    faults_of_every_kind,
    pauses_and_handovers,
    calm,
    a_hand_back,
    a_quiet_lane_beside_backlogs,
    a_quiet_tenant_beside_slow_rounds,
    a_quiet_tenant_beside_slow_claims,
    a_backlog_to_quick_endpoints,
]


def search(history, seeds):
    for seed in seeds:
        try:
            history(seed)
        except Exception as error:
            error.add_note(f"in {history.__name__}({seed})")
            raise


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.compat)])
def test_the_rules_hold_in(history, count, pytestconfig):
    first = (pytestconfig.getoption("seed") - 1) * count
    search(history, range(first, first + count))


def nothing(*_, **__):
    pass


def first_come(turns, lanes):
    for lane in sorted(lanes, key=lambda lane: lane[1].partition(":")[2] != "b"):
        place = None
        while place != (place := turns._places.get(lane, 0)):
            yield lane


def forget_stored_claims(room, survey, began, recount=Room.recount):
    return recount(room, survey._replace(claims=[]), began)


# Each is a method, a broken version of it, the histories that must notice, and how.
BREAKS = [
    (Room, "recount", forget_stored_claims, faults_of_every_kind, "exceeded"),
    (Room, "_rate_allows_at", lambda *_: -inf, calm, "a rate was exceeded"),
    (Room, "_fits", lambda *_: True, calm, "slots were exceeded"),
    (Room, "_closed_until", lambda *_: -inf, pauses_and_handovers, "a closed endpoint"),
    (DeliveryQueue, "keep_all", nothing, pauses_and_handovers, "left to recovery"),
    (DeliveryQueue, "note_due", nothing, faults_of_every_kind, "stranded"),
    (EventQueue, "filtered", nothing, pauses_and_handovers, "stranded"),
    (Scheduler, "_read", nothing, a_backlog_to_quick_endpoints, "stranded"),
    (Turns, "order", first_come, a_quiet_lane_beside_backlogs, "a quiet event waited"),
]


@pytest.mark.parametrize(("owner", "name", "broken", "history", "rule"), BREAKS)
def test_a_broken_scheduler_is_caught(monkeypatch, owner, name, broken, history, rule):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=rule):
        search(history, range(300))
