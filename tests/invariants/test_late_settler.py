"""A settler that resumes late must not write what it decided long ago."""

from outbox.model.reply import Outcome
from outbox.store.events.states import EventClaim
from tests.invariants.actors import Actor, at_write
from tests.invariants.rig import event
from tests.support.dispatching import claim_events


def test_it_does_not_end_a_new_event_that_has_the_same_id(rig):
    rig.events.insert_one(event("old", _id="order-1"))
    rig.dispatch()
    rig.finish(rig.start(rig.broker.take()), Outcome.REJECTED)
    settler = Actor(rig.settle, at_write(1))  # the first is the notice
    assert settler.paused
    rig.drain()
    rig.remove_finished()
    rig.events.insert_one(event("new", _id="order-1"))
    now = rig.clock.now()
    claim_events(rig.store, EventClaim("0" * 24, now, now), 1)

    settler.resume()
    rig.recover(None)

    assert rig.drain() == ["new"]
