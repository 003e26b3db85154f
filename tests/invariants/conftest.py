import math
from functools import partial

import pytest

from tests.invariants.actors import intercept
from tests.invariants.machine import SETTINGS, Outbox, add_endpoints
from tests.invariants.rig import Clock, Rig

# These read the monotonic clock. On the test's own, a slow machine changes no history.
TIMED = ("dispatch.dispatcher", "dispatch.intake", "store.events.claiming", "store.events.queries")


@pytest.fixture
def make_rig(settings, store, monkeypatch):
    intercept(monkeypatch)
    clock = Clock()
    for module in TIMED:
        monkeypatch.setattr(f"outbox.{module}.time", clock)
    # The real clock must not decide whether a worker uses what it has read ahead.
    monkeypatch.setattr("outbox.delivery.next_in_key.READ_AHEAD_SECONDS", math.inf)
    rigs = []

    def make(**overrides):
        rigs.append(Rig(settings, clock, **overrides))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.store.close()


@pytest.fixture
def rig(make_rig):
    """With one endpoint, which gets every event."""
    rig = make_rig()
    rig.add_endpoint("all")
    return rig


@pytest.fixture
def new_machine(make_rig):
    rig = make_rig(**SETTINGS)
    return partial(Outbox, rig, add_endpoints(rig))
