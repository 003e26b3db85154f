"""A suspect may wait long for a process of its own, and its claim may be another's by then."""

import asyncio

import pytest

from outbox.endpoints.handler.isolation import IsolatedRunner
from tests.invariants.rig import event


@pytest.mark.parametrize("change", [("lost", True), ("safe_until", 0.0)])
def test_a_suspect_whose_claim_is_over_does_not_run(rig, change):
    rig.events.insert_one(event("suspect"))
    rig.dispatch()
    [job] = rig.start(rig.broker.take())
    setattr(job, *change)

    reply = asyncio.run(IsolatedRunner(rig.settings, "worker").call("default:all", job))

    assert reply is None
