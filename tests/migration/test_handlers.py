"""The handlers of release 0.2 keep their waiting deliveries and their events."""

from outbox import Outbox, handler
from outbox.migration import migrate
from outbox.store import Store
from tests.migration.released import load


def test_a_handler_keeps_its_waiting_delivery_and_all_of_its_fanout_exchange(db, settings, drain):
    load(db, "0.2")
    mailer = db.outbox_endpoints.find_one({"name": "mailer", "tenant": "default"})["_id"]
    db.outbox_endpoints.update_many({"_id": {"$ne": mailer}}, {"$set": {"state": "paused"}})
    db.outbox_exchanges.insert_one({"tenant": "default", "name": "everything", "type": "fanout"})
    db.outbox_bindings.update_one({"endpoint": mailer}, {"$set": {"source": "everything"}})
    migrate(Store(db, settings), settings)

    seen, outbox = [], Outbox(db)
    handler("mailer", keys="mailer", exchange="everything")(lambda one: seen.append(one.event_id))
    outbox.publish("any.key", event_id="fanned-out", exchange="everything")
    outbox.publish("mailer", event_id="theirs", exchange="everything", tenant="acme")
    drain()
    assert sorted(seen) == ["fanned-out", "retrying-mailer", "theirs"]
    assert db.outbox_endpoints.distinct("_id", {"name": "mailer"}) == [mailer]
