from outbox.store.deliveries.states import MAX_TOKENS
from tests.invariants.rig import BrokenBroker, event


def test_a_queued_message_outlasts_any_number_of_refused_republishes(rig):
    rig.events.insert_one(event("slow"))
    rig.dispatch()
    rig.expire_claims()

    for _ in range(MAX_TOKENS + 2):
        assert rig.recover(BrokenBroker()).failed == 1

    assert len(rig.deliveries.find_one()["claimTokens"]) == MAX_TOKENS
    assert rig.recover(rig.broker).republished == 1
    first, newest = rig.broker.take()
    assert newest.token in rig.deliveries.find_one()["claimTokens"]
    assert len(rig.start([first])) == 1
