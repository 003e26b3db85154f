"""The migration's own rules, whatever its steps are."""

import pytest
from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError

from outbox import Admin
from outbox.errors import FormatError, NotMigrated
from outbox.migration import convert_history, migrate
from outbox.model.format import FORMAT_VERSION
from outbox.store import Store
from outbox.store.indexes import INDEXES
from tests.migration.killing import migrate_amid_kills
from tests.migration.released import load


@pytest.fixture
def store(db, settings):
    load(db, "0.1")
    return Store(db, settings)


def test_a_newer_format_is_refused_and_left_alone(store, db, settings):
    db.outbox_meta.update_one({"_id": "format"}, {"$set": {"version": FORMAT_VERSION + 1}})
    before = db.command("dbHash")["md5"]
    for part in (migrate, convert_history):
        with pytest.raises(FormatError, match="upgrade celery-mongo-outbox"):
            part(store, settings)
    assert db.command("dbHash")["md5"] == before


def test_management_names_the_way_out_of_an_old_format(store, settings):
    with pytest.raises(NotMigrated, match="outbox init"):
        Admin.from_store(store, settings).endpoints.pause("hook")


def test_delivery_does_not_wait_for_the_history(store, db, settings, drain, receiver):
    migrate(store, settings)
    admin = Admin.from_store(store, settings)
    for endpoint in admin.endpoints.list().items:
        if endpoint.name != "hook":
            admin.endpoints.pause(endpoint.name)
    admin.endpoints.update("hook", url=receiver.url())
    admin.events.replay("failed")

    assert {"failed", "pending", "retrying-hook"} <= set(drain().succeeded)
    assert store.schema.unconverted() == ["history"]


def test_indexes_follow_the_declaration_and_a_unique_one_never_lapses(
    store, db, settings, monkeypatch
):
    db.outbox_endpoints.create_index("createdAt", name="the_users_own")
    wanted = [
        IndexModel([("name", 1), ("tenant", 1)], name="name", unique=True),  # other fields
        IndexModel([("tenant", 1), ("_id", 1)], name="renamed"),
        IndexModel("announce", name="announce", partialFilterExpression={"announce": True}),
    ]
    monkeypatch.setitem(INDEXES, "endpoints", wanted)

    def insert_a_twin():
        with pytest.raises(DuplicateKeyError):
            db.outbox_endpoints.insert_one({"tenant": "default", "name": "hook"})

    migrate_amid_kills(settings, after_kill=insert_a_twin)

    found = {one["name"]: one for one in db.outbox_endpoints.list_indexes()}
    assert found.keys() == {"_id_", "the_users_own", "name", "renamed", "announce"}
    for model in wanted:
        assert dict(found[model.document["name"]]) == model.document | {"v": 2}
    assert list(found["name"]["key"]) == ["name", "tenant"]


def test_a_worker_outlasts_a_lease_that_it_cannot_take(store, db, stack):
    db.command("collMod", "outbox_leases", validator={"_id": "no other"})
    worker = stack.worker()
    worker.wait_for_log("could not acquire the lease")
    db.command("collMod", "outbox_leases", validator={})
    worker.wait_for_log("ready to deliver")
