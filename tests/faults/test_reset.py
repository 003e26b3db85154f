from datetime import datetime

from outbox import Admin
from outbox.dispatch.dispatch import DispatchState, dispatch
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity
from recovery import MongoRecoveryStore, recover


class Published(list):
    def publish(self, claims):
        self.extend(claim.event_id for claim in claims)
        return {}


def test_a_claim_that_is_reset_goes_before_its_endpoints_backlog(db, settings, receiver):
    with Admin.connect(settings) as admin:
        admin.endpoints.add("shop", receiver.url(), keys="#", max_concurrency=1)
    store, published, state = Store(db, settings), Published(), DispatchState(Capacity(slots=10))
    for event_id in ("first", "second", "third"):
        db.outbox_events.insert_one({"eventId": event_id, "routingKey": "a"})
        dispatch(store, published, store.clock, settings, state)
    expired = {"$set": {"claimExpiresAt": datetime.fromisoformat("2020-01-01T00:00Z")}}
    db.outbox_deliveries.update_one({"status": "CLAIMED"}, expired)

    assert recover(MongoRecoveryStore(db, settings)).reset == 1
    dispatch(store, published, store.clock, settings, state)

    assert published == ["first", "first"]
