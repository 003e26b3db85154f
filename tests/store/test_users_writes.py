"""Users write to the outbox's collections by hand, and mean something by it."""

from outbox.dispatch.upkeep import remove_finished
from tests.support.dispatching import ago, event


def test_a_failed_event_that_is_set_back_to_pending_has_its_failed_deliveries_replayed(
    db, outbox, drain, receiver, add_endpoint
):
    add_endpoint("fails", ["a"])
    add_endpoint("works", ["a"])
    receiver.respond = lambda request: 500 if request.path == "/fails" else 200
    outbox.publish("a", event_id="e")
    drain(max_attempts=1)
    receiver.respond = lambda request: 200
    db.outbox_events.update_many({"status": "FAILED"}, {"$set": {"status": "PENDING"}})
    drain()
    assert sorted(request.path for request in receiver.requests) == ["/fails", "/fails", "/works"]
    assert event(db, "e")["status"] == "DONE"


def test_the_deliveries_of_deleted_finished_events_go_when_their_retention_is_over(
    db, store, settings, outbox, drain, add_endpoint
):
    add_endpoint()
    for event_id in ("deleted", "kept"):
        outbox.publish("a", event_id=event_id)
    drain()
    db.outbox_events.delete_one({"eventId": "deleted"})
    db.outbox_events.update_one({"eventId": "kept"}, {"$set": {"retainFrom": ago(-30 * 86400)}})
    for days, left in ((6, ["deleted", "kept"]), (8, ["kept"])):
        remove_finished(store, settings, ago(-days * 86400))
        assert db.outbox_deliveries.distinct("eventId") == left
        assert db.outbox_attempts.count_documents({}) == len(left)
