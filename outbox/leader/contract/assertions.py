"""Assertions that show what was there, and that `python -O` cannot switch off."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from outbox.leader.outcomes import T

LONG = 600.0
"""A lease that no check outlasts, however slow the machine."""
SHORT = 0.05
"""A lease whose end a check waits for."""
PATIENCE = 30.0


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: wanted {wanted!r}, found {found!r}")


def present(found: T | None, what: str) -> T:
    if found is None:
        raise AssertionError(f"{what}: found None")
    return found


def eventually(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {PATIENCE:g} s for {what}")
        time.sleep(0.01)
    return found


@contextmanager
def raises(kind: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"wanted {kind.__name__}, but nothing was raised")
