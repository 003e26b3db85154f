"""An event that a user's transaction holds delays nothing but itself."""

import pytest

from outbox import NewEvent
from tests.support.dispatching import count, event


@pytest.fixture
def transaction(mongo_client):
    with mongo_client.start_session() as session:
        session.start_transaction()
        yield session


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("write", ["update", "delete"])
def test_a_held_routed_event_delays_only_its_own_status(
    db, admin, outbox, drain, add_endpoint, transaction, caplog, key, write
):
    add_endpoint()
    admin.endpoints.pause("hook")
    outbox.publish_many(NewEvent("a", event_id=id_, ordering_key=key) for id_ in ("held", "next"))
    drain()
    if write == "update":
        db.outbox_events.update_one({"eventId": "held"}, {"$set": {"note": 1}}, session=transaction)
    else:
        db.outbox_events.delete_one({"eventId": "held"}, session=transaction)
    admin.endpoints.resume("hook")

    assert sorted(drain().succeeded) == ["held", "next"]
    assert (event(db, "held")["status"], event(db, "next")["status"]) == ("ROUTED", "DONE")
    assert {line.eventId for line in caplog.records if "open transaction" in line.message} == {
        "held"
    }
    transaction.abort_transaction()
    drain(finish=True)
    assert event(db, "held")["status"] == "DONE"
    assert db.outbox_events.count_documents({"outboxProbe": {"$exists": True}}) == 0


def test_a_tenant_that_holds_all_its_pending_events_delays_no_other(
    db, outbox, leader, transaction
):
    outbox.publish_many(NewEvent("a", tenant="holds") for _ in range(100))
    outbox.publish("a", tenant="other")
    db.outbox_events.update_many({"tenant": "holds"}, {"$set": {"note": 1}}, session=transaction)
    leader.run()
    assert [count(db.outbox_events, status) for status in ("UNROUTED", "PENDING")] == [1, 100]
