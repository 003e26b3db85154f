import json


def test_erasures_are_redone_after_a_restore(guide, db, admin):
    page = guide("backup")
    for tenant in ("bank", "shop"):
        db.outbox_events.insert_one(
            {"tenant": tenant, "eventId": "evt_1", "routingKey": "order.paid", "payload": "private"}
        )
    snapshot = list(db.outbox_events.find())
    admin.tenants.erase("bank")
    admin.for_tenant("shop").events.erase_payload("evt_1")

    page.run("outbox audit-log")
    saved = json.loads((page.folder / "audit.json").read_text())["items"]
    assert {(one["action"], one["tenant"], one["subject"]) for one in saved} >= {
        ("tenant.erasure_begun", "bank", ""),
        ("event.payload_erased", "shop", "evt_1"),
    }

    for name in ("events", "audit", "tenants"):
        db[f"outbox_{name}"].delete_many({})
    db.outbox_events.insert_many(snapshot)
    page.run("outbox tenant erase")
    page.finish()
    assert db.outbox_events.distinct("tenant") == ["shop"]
    assert "private" not in str(db.outbox_events.find_one())
