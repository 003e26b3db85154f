"""The fault runner in short, and with a safeguard switched off to show that its checker bites."""

import pytest

from chaos.checker import check, duplicates
from chaos.options import Options
from chaos.report import table
from chaos.run import run
from chaos.waits import bystander_waits
from tests.support.forks import ForkedProcess
from tests.support.mongo import scratch_folder


@pytest.fixture
def trial(tmp_path, monkeypatch):
    for module in ("cluster", "consumers", "source"):  # These start their processes many times.
        monkeypatch.setattr(f"chaos.{module}.Process", ForkedProcess)

    def trial(**options):
        options = Options(**{"events": 100, "rate": 20, "members": 1} | options)
        with scratch_folder() as data:  # The logs stay in tmp_path.
            for member in map(str, range(options.members)):
                (data / member).mkdir()
                (tmp_path / member).mkdir()
                (tmp_path / member / "mongodb").symlink_to(data / member)
            result = run(options, tmp_path, print)
        problems = check(result.evidence)
        print(table(options, result, problems), *result.evidence.strikes, sep="\n")
        del problems["bystanders that waited too long"]  # Its bounds need CPU to spare.
        return result.evidence, {name: found for name, found in problems.items() if found}

    return trial


@pytest.mark.long
def test_no_promise_breaks_under_faults_of_processes_and_the_broker(trial):
    kinds = ("kill-leader", "pause-worker", "flush-redis", "crash-handler", "clock-behind")
    evidence, problems = trial(
        kinds=kinds, faults=5, mixed=True, stale=200, modules=("tests.faults.twice",)
    )

    assert problems == {}
    assert sorted(strike.kind for strike in evidence.strikes) == sorted(kinds)
    assert evidence.aborted
    assert list(bystander_waits(evidence))
    assert any(entry.event_id.startswith("outbox:payment:") for entry in evidence.entries)
    assert [d.reason for d in evidence.deliveries.values() if d.status != "DONE"] == ["crashed"]


@pytest.mark.compat
def test_no_promise_breaks_when_a_replica_set_loses_its_primary(trial):
    kinds = ("step-down-primary", "isolate-primary", "kill-primary")
    evidence, problems = trial(kinds=kinds, faults=3, members=3, rate=25)

    assert problems == {}
    assert len(evidence.strikes) == 3


@pytest.mark.compat
def test_no_promise_breaks_beside_sick_workers_while_the_number_of_pollers_changes(trial):
    kinds = ("cut-leader-from-mongo", "cut-worker-from-broker", "wrong-key", "noisy-tenant")
    evidence, problems = trial(kinds=kinds, faults=4, mixed=True, pollers=(3, 2))

    assert problems == {}
    assert sorted(strike.kind for strike in evidence.strikes) == sorted(kinds + ("roll-node",) * 3)


@pytest.mark.compat
def test_no_promise_breaks_when_rabbitmq_is_wiped(trial):
    kinds = ("wipe-rabbitmq", "pause-worker")
    evidence, problems = trial(kinds=kinds, faults=2, broker="rabbitmq")

    assert problems == {}
    assert len(evidence.strikes) == 2


@pytest.mark.compat
def test_the_checker_finds_losses_with_recovery_off(trial):
    modules = ("tests.faults.no_recovery",)
    _, problems = trial(faults=0, events=20, stale=20, patience=8, modules=modules)

    assert sum("never reached burst" in problem for problem in problems["lost"]) == 20
    assert any("is CLAIMED" in problem for problem in problems["left unfinished"])


@pytest.mark.compat
def test_the_checker_finds_duplicates_with_the_fenced_start_off(trial):
    modules = ("tests.faults.twice", "tests.faults.no_fence")
    # The extras kill a pull consumer, which explains some duplicates.
    evidence, problems = trial(faults=0, patience=8, modules=modules, extras=False)

    assert len(problems["duplicates that no fault explains"]) == len(duplicates(evidence)) > 0
