"""Any history keeps the rules for claims, and ends well once the faults stop.

For a longer search: INVARIANT_HISTORIES=2000 INVARIANT_SEED=7 pytest --timeout=0 THIS_FILE
"""

import os

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis.stateful import run_state_machine_as_test

from tests.invariants.fences import REMOVALS

HISTORIES = int(os.environ.get("INVARIANT_HISTORIES", "15"))
SEED = int(os.environ.get("INVARIANT_SEED", "1"))


def search(new_machine, histories):
    options = hypothesis.settings(
        max_examples=histories,
        stateful_step_count=40,
        phases=[Phase.generate],  # shrinking would take minutes on a real database
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(SEED)(lambda: new_machine()), settings=options)


def test_any_history_keeps_the_rules(new_machine):
    search(new_machine, HISTORIES)


def test_the_search_finds_a_missing_fence(new_machine, monkeypatch):
    REMOVALS["first to start"](monkeypatch)

    with pytest.raises(AssertionError, match="a running claim was taken"):
        search(new_machine, 200)
