"""Collections and indexes that a user made before the outbox did."""

import pytest

from outbox import ConfigurationError, Outbox
from outbox.store import Store


def findings(outbox):
    found = outbox.json("doctor", code=None)["findings"]
    return {one["cause"]: one for one in found if one["check"] == "schema"}


@pytest.mark.parametrize("collation", [{"strength": 2}, {"numericOrdering": True}])
def test_a_collation_that_confuses_ids_is_refused(outbox, db, collation):
    db.create_collection("outbox_events", collation={"locale": "en"} | collation)
    with pytest.raises(ConfigurationError, match="outbox_events was created with a collation"):
        Outbox(db).publish("k", event_id="link-aB3")
    assert "rename the collection" in outbox("init", code=2).stderr
    assert list(findings(outbox)) == ["loose_collation"]
    assert db.outbox_events.count_documents({}) == 0


def test_only_a_unique_index_on_the_id_can_confuse_ids(db):
    blind = {"locale": "en", "strength": 1}
    db.create_collection("outbox_events", collation={"locale": "en"})
    db.outbox_events.create_index("routingKey", collation=blind)
    for event_id in ("link-aB3", "link-Ab3"):
        Outbox(db).publish("k", event_id=event_id)
    assert db.outbox_events.count_documents({}) == 2
    db.outbox_events.delete_many({})
    db.outbox_events.create_index("eventId", unique=True, collation=blind)
    with pytest.raises(ConfigurationError, match="unique index eventId_1 on outbox_events"):
        Outbox(db).publish("k")


def test_doctor_names_a_ttl_index_of_the_users(outbox, store, db):
    assert list(findings(outbox)) == [None]
    db.outbox_events.create_index("createdAt", expireAfterSeconds=60)
    done = {"status": {"$in": ["DONE"]}}
    db.outbox_deliveries.create_index("at", expireAfterSeconds=60, partialFilterExpression=done)
    found = findings(outbox)
    assert {cause: one["level"] for cause, one in found.items()} == {
        "ttl_index": "problem",
        "ttl_index_on_finished": "warning",
    }
    assert 'db.outbox_events.dropIndex("createdAt_1")' in found["ttl_index"]["fix"]


def test_an_index_in_the_way_of_ours_is_named_for_dropping(outbox, db, settings):
    db.outbox_deliveries.create_index(["tenant", "_id"], name="mine")
    db.outbox_tokens.create_index("owner", name="tenant")
    drop = 'db.outbox_deliveries.dropIndex("mine")'
    assert drop in outbox("init", code=2).stderr
    with pytest.raises(ConfigurationError, match="mine on outbox_deliveries is our index tenant"):
        Store(db, settings).prepare()
    db.outbox_deliveries.drop_index("mine")
    [(cause, finding)] = findings(outbox).items()
    assert cause == "index_conflict"
    assert 'db.outbox_tokens.dropIndex("tenant")' in finding["fix"]
    db.outbox_tokens.drop_index("tenant")
    outbox("init")
    assert list(findings(outbox)) == [None]
