"""Any history keeps the rules for claims, and ends well once the faults stop.

For a longer search: pytest --histories 2000 --seed 7 --timeout=0 THIS_FILE
"""

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis.stateful import run_state_machine_as_test

from tests.invariants.fences import REMOVALS


def search(new_machine, histories, seed):
    options = hypothesis.settings(
        max_examples=histories,
        stateful_step_count=40,
        phases=[Phase.generate],  # shrinking would take minutes on a real database
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: new_machine()), settings=options)


def test_any_history_keeps_the_rules(new_machine, pytestconfig):
    search(new_machine, pytestconfig.getoption("histories"), pytestconfig.getoption("seed"))


def test_the_search_finds_a_missing_fence(new_machine, monkeypatch):
    REMOVALS["first to start"](monkeypatch)

    with pytest.raises(AssertionError, match="a running claim was taken"):
        search(new_machine, 200, seed=1)
