"""Seeded histories of the scheduler. To repeat one, call its function with the seed that failed."""

from collections import defaultdict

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
    """Without a fault, the events of a routing key are sent to each endpoint once and in order."""
    world = random_world(seed, faults=0)
    play(world, lambda: None)
    world.come_to_rest(120)
    sent = defaultdict(list)
    for _, one in world.claimed:
        sent[one.endpoint, one.event.lane, one.line].append(one.event.number)
    for numbers in sent.values():
        assert numbers == sorted({*numbers}), "events went out of order"


def a_quiet_lane_beside_backlogs(seed):
    """The backlog is another tenant's, its own tenant's, or that of an endpoint for all tenants."""
    world = Simulation(seed, batch=(10, 20, 50)[seed % 3], slots=(40, 100)[seed % 2])
    pick, kind = world.random, ("tenant", "key", "shared")[seed // 6 % 3]
    quiet = ("a" if kind == "key" else "b", "z")
    busy = [("a", key) for key in "uvw"[: pick.randint(1, 3)]]
    if kind == "shared":
        world.add_endpoint("*", [*busy, quiet], seconds=0.1, max_concurrency=pick.choice([1, 5]))
    else:
        world.add_endpoint(quiet[0], [quiet])
        for lane in busy * pick.randint(1, 2):
            world.add_endpoint("a", [lane], seconds=pick.choice([0.3, 3]), max_concurrency=100)
    for number in range(300):
        world.publish(*busy[number % len(busy)], announce=False)
    world.run(pick.choice([0, 0.1, 0.5, 2.5]))

    event = world.publish(*quiet)

    def is_sent():
        return any(one.event is event for _, one in world.claimed[-200:])

    assert world.run(0.5, is_sent), "a quiet event waited behind a backlog"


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
    a_quiet_lane_beside_backlogs,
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
@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.compat)])
def test_the_rules_hold_in(history, count, pytestconfig):
    first = (pytestconfig.getoption("seed") - 1) * count
    search(history, range(first, first + count))
