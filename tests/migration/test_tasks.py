"""Programs are upgraded before the workers, so they enqueue while an old release still routes."""

from outbox.migration import migrate
from outbox.store import Store
from tests.migration.released import source_of
from tests.support.waiting import wait_for

NEW_PROGRAM = """
import os
from pymongo import MongoClient
from outbox import Outbox
from tests.migration.shop_app import run

outbox = Outbox(MongoClient(os.environ["OUTBOX_MONGO_URL"]).get_default_database())
outbox.enqueue(run.s(label="first"), ordering_key="k")
outbox.enqueue(run.s(label="second"), ordering_key="k")
outbox.enqueue(run.s(label="untracked"), track=False)
"""


def test_tasks_that_an_old_worker_left_unrouted_run(db, settings, stack, tmp_path):
    old = {"PYTHONPATH": source_of("0.2", tmp_path / "old")}
    old_worker, old_beat = stack.worker(**old), stack.beat(**old)
    stack.wait_until_ready()
    assert stack.run("python", "-c", NEW_PROGRAM).wait() == 0
    # With release 0.1, a customer's token could publish any body on an exchange of that name.
    task = db.outbox_events.find_one({}, {"_id": 0, "routingKey": 1, "exchange": 1, "payload": 1})
    db.outbox_events.insert_one(task | {"eventId": "customers", "tenant": "acme"})
    wait_for(lambda: db.outbox_events.count_documents({"status": "UNROUTED"}) == 4)
    old_worker.stop()
    old_beat.stop()

    migrate(Store(db, settings), settings)
    stack.run("celery", "-A", "tests.migration.shop_app", "worker", "--pool=solo")
    stack.beat()

    wait_for(lambda: db.effects.count_documents({}) == 3)
    ran = [effect["value"] for effect in db.effects.find().sort("_id")]
    assert [label for label in ran if label != "untracked"] == ["first", "second"]
    assert db.outbox_events.find_one({"eventId": "customers"})["status"] == "UNROUTED"
