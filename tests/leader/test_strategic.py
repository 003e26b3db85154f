from collections import Counter
from datetime import UTC, datetime

import pytest

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader import (
    BackendError,
    Candidate,
    Elected,
    Election,
    FirstRegistered,
    MemoryLeases,
    RandomChoice,
    Scored,
    Skipped,
)
from tests.leader.faulty import Faulty, down
from tests.support.waiting import wait_for

THEN = datetime(2030, 1, 1, tzinfo=UTC)


def candidate(node, **figures):
    return Candidate(node=node, registered_at=THEN, expires_at=THEN, **figures)


def ranking(policy, *candidates):
    return "".join(each.node for each in policy(candidates))


def test_scores_weigh_success_idleness_and_nodes():
    field = [
        candidate("f", failures=5, idle_seconds=60),
        candidate("n", idle_seconds=50),
        candidate("s", successes=5, idle_seconds=10),
    ]
    assert ranking(Scored(idle=0), *field) == "snf"
    assert ranking(Scored(success=0), *field) == "fns"
    assert ranking(Scored(), *field) == "nfs"
    assert ranking(Scored(nodes={"s": 2}), *field) == "snf"
    assert ranking(Scored(success=0, idle=0), *field) == "fns"
    assert ranking(Scored()) == ""


@pytest.mark.parametrize("later", [0, 0.1, 1e6 + 0.7])
def test_scores_do_not_depend_on_when_a_node_looks(later):
    field = candidate("a", idle_seconds=later), candidate("b", failures=9, idle_seconds=later + 0.3)
    assert ranking(Scored(), *field) == "ba"


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "1"])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(InvalidInput, match="weight"):
        Scored(nodes={"a": weight})


def test_lots_are_even():
    wins = Counter(
        ranking(RandomChoice(), candidate("a", successes=draw), candidate("b"), candidate("c"))[0]
        for draw in range(900)
    )
    assert all(250 < wins[node] < 350 for node in "abc")


@pytest.mark.parametrize("policy", [RandomChoice(), Scored()], ids=["random", "scored"])
def test_nodes_agree_on_one_winner_and_all_get_a_turn(backend, name, policy):
    nodes = {n: Election(backend, name, node=n, policy=policy, candidate_time=600) for n in "abc"}
    for node in nodes:
        backend.register(name, node=node, candidate_time=600)
    winners = set()
    for _ in range(100):
        winner, *others = (each.node for each in policy(nodes["a"].candidates()))
        assert [nodes[other].run(pytest.fail) for other in others] == [Skipped(), Skipped()]
        assert nodes[winner].run(lambda: 1) == Elected(1)
        winners.add(winner)
        if len(winners) == 3:
            break
    assert winners == set("abc")


def test_a_silent_winner_is_passed_over_once_it_expires(clock):
    backend = MemoryLeases()
    first, second = (Election(backend, "job", node=n, policy=FirstRegistered()) for n in "ab")
    assert first.run(lambda: 1) == Elected(1)
    clock.now += 59
    assert second.run(lambda: 1) == Skipped()
    clock.now += 1
    assert second.run(lambda: 1) == Elected(1)


@pytest.mark.parametrize("block", [Election.candidacy, Election.hold])
def test_a_candidacy_is_refreshed_in_the_background(block):
    backend = Faulty()
    with block(Election(backend, "job", policy=Scored(), candidate_time=0.03)):
        backend.faults["register"] = down
        wait_for(lambda: backend.calls["register"] > 3)


def test_a_candidacy_ends_with_its_block():
    election = Election(MemoryLeases(), "job", node="a", policy=Scored())
    with election.candidacy():
        assert [each.node for each in election.candidates()] == ["a"]
    assert election.candidates() == []


def test_a_failed_registration_or_policy_is_no_skip():
    unreachable = Election(Faulty(register=down), "job", policy=Scored())
    assert type(unreachable.run(pytest.fail).error) is BackendError
    broken = Election(MemoryLeases(), "job", policy=lambda candidates: 1 / 0)
    assert type(broken.run(pytest.fail).error) is ZeroDivisionError


def test_candidates_are_limited(backend, name, monkeypatch):
    for module in ("candidacy", "backends.record", "backends.mongo", "backends.redis"):
        monkeypatch.setattr(f"outbox.leader.{module}.MAX_CANDIDATES", 2)
    results = [
        Election(backend, name, node=node, policy=FirstRegistered(), candidate_time=600).run(int)
        for node in "abc"
    ]
    assert results[:2] == [Elected(0), Skipped()]
    assert "already has 2 candidates" in str(results[2].error)


def test_candidates_need_a_policy_and_a_registry():
    class LeasesOnly(MemoryLeases):
        register = None

    with pytest.raises(ConfigurationError, match="CandidateRegistry"):
        Election(LeasesOnly(), "job", policy=Scored())
    with pytest.raises(ConfigurationError, match="policy"):
        Election(MemoryLeases(), "job").candidacy()
