"""An event that its producer's open transaction holds waits, and only its own key with it."""

import pytest

from tests.invariants.rig import event


@pytest.fixture
def rig(make_rig):
    rig = make_rig(batch_size=3)
    rig.add_endpoint("all")
    return rig


def test_a_held_event_holds_up_its_key_alone(rig, db):
    keyed = [event(f"k{n}", _id=n, orderingKey="k") for n in range(1, 6)]
    rig.events.insert_many([event("before", _id=0), *keyed, event("after", _id=9)])

    with db.client.start_session() as session, session.start_transaction():
        db.outbox_events.update_one({"_id": 1}, {"$set": {"note": "mine"}}, session=session)
        assert rig.drain() == ["before", "after"]

    assert rig.drain() == ["k1", "k2", "k3", "k4", "k5"]
