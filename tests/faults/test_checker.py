"""Each check fails on evidence that breaks its promise, and no other check does."""

from collections import Counter

import pytest

from chaos.builds import Build
from chaos.checker import check
from chaos.evidence import Attempt, Delivery, Entry, Evidence, Strike
from chaos.faults import FAULTS, possible_kinds
from chaos.options import Options
from chaos.plan import Roll, Upgrade, plan, with_rolls
from chaos.receiver import Arrival
from chaos.workload import BYSTANDERS, Sent
from outbox.model.names import partition_of

pytestmark = pytest.mark.compat

UNEXPLAINED = "duplicates that no fault explains"
SUCCEEDED = Attempt(110, 0.1, 2, "succeeded")
VANISHED = Attempt(100, None, 1, "interrupted", interrupted=True)


def arrival(event_id, **changes):
    return Arrival(100, "ordered", event_id, "body", True, 200, 1)._replace(**changes)


@pytest.fixture
def evidence():
    sent = [
        Sent("a", "ordered", "body", 1, "key"),
        Sent("b", "ordered", "body", 2, "key"),
        Sent("p", "payment", "body", 3, "account", amount=5),
        Sent("q", "payment", "body", 4, "account", amount=7),
    ]
    keys = [("ordered", "a"), ("ordered", "b"), ("books", "p"), ("books", "q")]
    return Evidence(
        committed={event.event_id: event for event in sent},
        aborted={"x"},
        arrivals=[arrival("a"), arrival("b")],
        entries=[Entry("p", "body", 1), Entry("q", "body", 2)],
        balance=12,
        statuses=dict.fromkeys("abpq", "DONE"),
        deliveries={key: Delivery(key[1], "DONE", [SUCCEEDED]) for key in keys},
        strikes=[],
        complaints=[],
    )


def broken(evidence):
    return [name for name, found in check(evidence).items() if found]


def delivery(**changes):
    return {("ordered", "b"): Delivery("b", "DONE", [SUCCEEDED])._replace(**changes)}


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("lost", "arrivals", [arrival("a")]),
        ("lost", "arrivals", [arrival("a"), arrival("b", status=500)]),
        ("lost", "entries", [Entry("p", "body", 1)]),
        ("invented", "arrivals", [arrival("a"), arrival("b"), arrival("x")]),
        ("invented", "arrivals", [arrival("a"), arrival("b"), arrival("b", endpoint="audit")]),
        ("invented", "arrivals", [arrival("a"), arrival("b", tenant="another")]),
        ("damaged or badly signed", "arrivals", [arrival("a"), arrival("b", digest="other")]),
        ("damaged or badly signed", "arrivals", [arrival("a"), arrival("b", signed=False)]),
        ("left unfinished", "statuses", dict.fromkeys("abp", "DONE") | {"q": "ROUTED"}),
        ("left unfinished", "deliveries", delivery(status="CLAIMED")),
        ("attempts used up by our own faults", "deliveries", delivery(failures=1)),
        ("errors in the transactional balance", "balance", 19),
        ("out of order", "arrivals", [arrival("b"), arrival("a")]),
        ("out of order", "entries", [Entry("p", "body", 2), Entry("q", "body", 1)]),
        ("over a cap outside a fault", "arrivals", [arrival("a"), arrival("b", in_flight=51)]),
        ("unasked exits and tracebacks", "complaints", ["node1-worker ended with 1"]),
    ],
)
def test_a_broken_promise_is_found(evidence, name, field, value):
    assert broken(evidence) == []
    setattr(evidence, field, value)
    assert broken(evidence) == [name]


@pytest.mark.parametrize(
    ("first", "strike", "repeats", "explained"),
    [
        (VANISHED, Strike("kill-worker", True, 101, 102, victim=1), 1, True),
        (VANISHED, Strike("kill-mongo", True, 101, 109, hits_every_worker=True), 1, True),
        (VANISHED, Strike("kill-worker", True, 107, 108, victim=1), 1, True),
        (VANISHED, Strike("kill-worker", True, 110.1, 111, victim=1), 1, False),
        (VANISHED, Strike("kill-worker", True, 101, 102, victim=1), 2, False),
        (VANISHED, Strike("kill-worker", True, 101, 102, victim=3), 1, False),
        (VANISHED, Strike("pause-worker", True, 80, 90, victim=1), 1, False),
        (VANISHED, Strike("pause-worker", True, 120, 130, victim=1), 1, False),
        (VANISHED, Strike("kill-redis", True, 99, 105), 1, False),
        (VANISHED, Strike("cut-worker-from-broker", True, 99, 105, loses_until=105), 1, False),
        (VANISHED, Strike("term-worker", True, 99, 105), 1, False),
        (Attempt(100, 5, 1, "unavailable"), Strike("pause-worker", True, 100, 105, 1), 1, True),
        (Attempt(100, 5, 1, "failed"), Strike("pause-worker", True, 100, 105, 1), 1, False),
        (Attempt(100, 1, 1, "succeeded"), Strike("kill-worker", True, 100, 105, 1), 1, False),
    ],
)
def test_a_duplicate_needs_its_own_attempt_that_a_fault_cut_short(
    evidence, first, strike, repeats, explained
):
    evidence.arrivals += [arrival("b")] * repeats
    evidence.deliveries |= delivery(attempts=[first, SUCCEEDED])
    evidence.strikes = [strike]

    assert broken(evidence) == ([] if explained else [UNEXPLAINED])


@pytest.mark.parametrize(
    ("kind", "found"),
    [
        ("pause-worker", []),
        ("kill-worker", ["out of order"]),
        ("cut-worker-from-mongo", ["out of order"]),
    ],
)
def test_only_a_paused_worker_may_repeat_an_event_after_a_later_one(evidence, kind, found):
    evidence.arrivals.append(arrival("a"))
    evidence.deliveries["ordered", "a"] = Delivery("a", "DONE", [VANISHED, SUCCEEDED])
    evidence.strikes = [Strike(kind, True, 100, 112, victim=1)]

    assert broken(evidence) == found


def test_tenants_that_share_an_ordering_key_have_no_order_between_them(evidence):
    evidence.committed["a"] = Sent("a", "ordered", "body", 1, "key", tenant="another")
    evidence.arrivals = [arrival("b"), arrival("a", tenant="another")]

    assert broken(evidence) == []


@pytest.mark.parametrize(
    ("strike", "excused"),
    [
        (Strike("cut-worker-from-mongo", True, 95, 105, victim=1), True),
        (Strike("cut-worker-from-broker", True, 95, 105), False),
        (Strike("kill-worker", True, 99, 100, victim=1), False),
        (Strike("roll-node", True, 99, 101), False),
    ],
)
def test_only_a_worker_that_outlives_its_claim_may_exceed_a_cap(evidence, strike, excused):
    evidence.arrivals[1] = arrival("b", in_flight=51)
    evidence.strikes = [strike]

    assert broken(evidence) == ([] if excused else ["over a cap outside a fault"])


def loss(began, until):
    return Strike("any", True, began, until, loses_until=until)


def outage(began, healed, stops="everything"):
    return Strike("any", True, began, healed, stops=stops)


def bystander_waited(evidence, seconds):
    evidence.committed["w"] = Sent("w", "bystander", "body")
    evidence.committed_at["w"] = 100
    evidence.statuses["w"] = "DONE"
    evidence.arrivals[2:] = [arrival("w", endpoint="bystander", at=100 + seconds)]
    return broken(evidence)


# The event is committed at 100. A takeover may take 4 s, sending again 8 s, and the delivery 1 s.
@pytest.mark.parametrize(
    ("strikes", "allowed"),
    [
        ([], 5),
        ([Strike("noisy-tenant", True, 90, 120)], 5),
        ([loss(99, 99)], 5),
        ([loss(100, 100)], 9),
        ([loss(106, 106)], 5),
        ([loss(90, 120)], 9),
        ([loss(100, 120)], 13),
        ([loss(100, 100), loss(107, 107)], 16),
        ([outage(99, 110)], 23),
        ([outage(80, 90)], 5),
        ([outage(106, 120)], 5),
        ([outage(99, 110, "ticks")], 5),
        ([outage(99, 110, "ticks"), loss(100, 100)], 23),
    ],
)
def test_a_bystander_may_wait_as_long_as_the_faults_that_it_met_explain(evidence, strikes, allowed):
    evidence.strikes = strikes

    assert bystander_waited(evidence, allowed - 0.1) == []
    assert bystander_waited(evidence, allowed + 0.1) == ["bystanders that waited too long"]


def test_a_bystanders_wait_counts_only_once_every_node_is_upgraded(evidence):
    evidence.upgraded_at = 101
    assert bystander_waited(evidence, 60) == []
    evidence.upgraded_at = 99
    assert bystander_waited(evidence, 60) == ["bystanders that waited too long"]


@pytest.mark.parametrize("pollers", [2, 3, 4])
def test_every_partition_has_a_bystander(pollers):
    assert {partition_of(tenant, pollers) for tenant in BYSTANDERS} == set(range(pollers))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_hundred_faults_have_every_kind_alone_and_mixed(seed, broker):
    kinds = possible_kinds(broker, members=3)
    episodes = plan(seed, 100, kinds)

    assert episodes == plan(seed, 100, kinds) != plan(seed + 1, 100, kinds)
    assert sum(map(len, episodes)) == 100
    assert {episode[0].kind for episode in episodes if len(episode) == 1} == set(kinds)
    assert {step.kind for episode in episodes if len(episode) > 1 for step in episode} == set(kinds)
    for episode in episodes:
        assert max(Counter(FAULTS[step.kind].target for step in episode).values()) == 1


def test_faults_strike_before_between_and_after_the_steps_of_a_rolling_change():
    episodes = plan(1, 5, possible_kinds("redis", members=3))
    steps = with_rolls(episodes, Options(upgrade_from=Build("old", "python"), pollers=(1, 3)))

    assert steps[::2] == episodes
    assert isinstance(steps[1], Upgrade)
    assert steps[3::2] == [Roll(node, 3) for node in range(3)]
