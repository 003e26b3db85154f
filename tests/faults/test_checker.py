"""Each check fails on evidence that breaks its promise, and no other check does."""

from collections import Counter

import pytest

from chaos.checker import check
from chaos.evidence import Attempt, Delivery, Entry, Evidence, Strike
from chaos.faults import FAULTS
from chaos.plan import plan
from chaos.receiver import Arrival
from chaos.workload import Sent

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
        (VANISHED, Strike("kill-worker", True, 101, 102, victim=1), 2, False),
        (VANISHED, Strike("kill-worker", True, 101, 102, victim=3), 1, False),
        (VANISHED, Strike("pause-worker", True, 80, 90, victim=1), 1, False),
        (VANISHED, Strike("pause-worker", True, 120, 130, victim=1), 1, False),
        (VANISHED, Strike("kill-redis", True, 99, 105), 1, False),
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
    ("kind", "found"), [("pause-worker", []), ("kill-worker", ["out of order"])]
)
def test_only_a_paused_worker_may_repeat_an_event_after_a_later_one(evidence, kind, found):
    evidence.arrivals.append(arrival("a"))
    evidence.deliveries["ordered", "a"] = Delivery("a", "DONE", [VANISHED, SUCCEEDED])
    evidence.strikes = [Strike(kind, True, 100, 112, victim=1)]

    assert broken(evidence) == found


@pytest.mark.parametrize("seed", range(20))
def test_fifty_faults_have_every_kind_alone_and_mixed(seed):
    episodes = plan(seed, 50, list(FAULTS))

    assert episodes == plan(seed, 50, list(FAULTS)) != plan(seed + 1, 50, list(FAULTS))
    assert sum(map(len, episodes)) == 50
    assert {episode[0].kind for episode in episodes if len(episode) == 1} == set(FAULTS)
    assert {step.kind for episode in episodes if len(episode) > 1 for step in episode} == set(
        FAULTS
    )
    for episode in episodes:
        assert max(Counter(FAULTS[step.kind].target for step in episode).values()) == 1
