"""What the rules share. Their assertions show what was there, also under `python -O`."""

import time
import unittest
import uuid
from collections.abc import Callable
from typing import NoReturn

from outbox.leader.backend import Grant, Holder, LeaseBackend
from outbox.leader.outcomes import T

# These two are lease times in seconds.
LONG = 600.0  # No check outlasts such a lease, however slow the machine.
SHORT = 0.05  # A check waits for the end of such a lease.
MAX_WAIT_SECONDS = 30.0

expect = unittest.TestCase().assertEqual
raises = unittest.TestCase().assertRaises


def present(found: T | None, what: str) -> T:
    if found is None:
        raise AssertionError(f"{what}: found None")
    return found


def eventually(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {MAX_WAIT_SECONDS:g} s for {what}")
        time.sleep(0.01)
    return found


def raising(error: BaseException) -> Callable[[], NoReturn]:
    def action() -> NoReturn:
        raise error

    return action


def ask(
    backend: LeaseBackend, name: str, *, slots: int = 1, node: str = "a", lease_time: float = LONG
) -> Grant | None:
    owner = uuid.uuid4().hex
    return backend.acquire(name, slots=slots, owner=owner, node=node, lease_time=lease_time)


def take(
    backend: LeaseBackend, name: str, *, slots: int = 1, node: str = "a", lease_time: float = LONG
) -> Holder:
    grant = ask(backend, name, slots=slots, node=node, lease_time=lease_time)
    return present(grant, "the grant of a free slot").holder
