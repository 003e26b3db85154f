"""A bulk replay keeps the order of a key, though the leader works while it goes on."""

import pytest

from outbox.model.reply import Outcome
from tests.invariants.actors import Actor, at_write
from tests.invariants.rig import event


@pytest.mark.parametrize(("batch", "stop"), [(1000, at_write(0, "halfway")), (3, at_write(1))])
def test_a_replay_of_many_keeps_their_order(make_rig, monkeypatch, batch, stop):
    monkeypatch.setattr("outbox.manage.replays.MAX_LIMIT", batch)
    rig = make_rig()
    rig.add_endpoint("all", "order.*")
    names = [f"e{n}" for n in range(7)]
    rig.events.insert_many([event(name, _id=name, orderingKey="k") for name in names])
    assert rig.drain(Outcome.REJECTED) == names

    operator = Actor(rig.admin.deliveries.replay_matching, stop)
    sent = rig.drain()
    if operator.paused:
        operator.resume()

    assert sent + rig.drain() == names
    assert operator.result.replayed == len(names)
