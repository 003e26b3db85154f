"""The behaviour that every lease backend must show. It needs no test framework.

    @pytest.mark.parametrize("check", checks(), ids=str)
    def test_my_backend(check):
        check(MyLeases())

Each check works under a fresh name that starts with `contract-`, and leaves it behind.
"""

import inspect
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from outbox.leader.backend import LeaseBackend
from outbox.leader.contract import elections, leases, strategic
from outbox.leader.contract.forms import FORMS

__all__ = ["Check", "checks"]


@dataclass(frozen=True)
class Check:
    """Call it with a backend. It raises `AssertionError` if the backend breaks the rule."""

    name: str
    _rule: Callable[[Any, str], None]

    def __call__(self, backend: LeaseBackend) -> None:
        self._rule(backend, f"contract-{uuid.uuid4().hex}")

    def __str__(self) -> str:
        return self.name


def checks(*, candidates: bool = True) -> list[Check]:
    """List the checks. Pass `candidates=False` for a backend that is no `CandidateRegistry`."""
    found = []
    for module in (leases, elections, *([strategic] if candidates else [])):
        # Each public function of these modules is a rule. One that takes a form is run in each.
        for name, rule in inspect.getmembers(module, inspect.isfunction):
            if rule.__module__ != module.__name__ or name.startswith("_"):
                continue
            if "form" in inspect.signature(rule).parameters:
                found += [Check(f"{form.name}-{name}", partial(rule, form=form)) for form in FORMS]
            else:
                found.append(Check(name, rule))
    return found
