from datetime import datetime

from recovery import MongoRecoveryStore, recover


def test_a_claim_that_is_reset_goes_before_its_endpoints_backlog(
    db, store, settings, add_endpoint, leader
):
    add_endpoint(max_concurrency=1)
    for event_id in ("first", "second", "third"):
        db.outbox_events.insert_one({"eventId": event_id, "routingKey": "a"})
        leader.run()
    expired = {"$set": {"claimExpiresAt": datetime.fromisoformat("2020-01-01T00:00Z")}}
    db.outbox_deliveries.update_one({"status": "CLAIMED"}, expired)

    # They share a clock. One of its own may be ahead, and the delivery would not be due yet.
    assert recover(MongoRecoveryStore(store, settings)).reset == 1
    leader.run()

    assert [claim.event_id for claim in leader.publisher.sent] == ["first", "first"]
