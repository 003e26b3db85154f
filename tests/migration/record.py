"""Makes a sample database with the real processes of a release. Run it inside that release:

    mkdir /tmp/old && git archive COMMIT outbox tasks recovery | tar -x -C /tmp/old
    cd /tmp/old && PYTHONPATH=/path/to/checkout python -m tests.migration.record 0.2

An event's id names the state in which it is left, and its routing key is its endpoint's name.
"""

import os
import sys
import tempfile
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bson import json_util
from pymongo import MongoClient

from outbox import Admin, Outbox
from outbox.local.servers import Mongod, Redis
from tests.migration.released import KEY, SECRET, SLACK_PATH, sample_path
from tests.support.receiver import Receiver
from tests.support.stack import ROOT, Stack
from tests.support.waiting import wait_for

SOON, NEXT_YEAR = timedelta(minutes=30), timedelta(days=365)
NOWHERE = "127.0.0.1:9"
# Under this validator, the worker gets only half way through the work on three events.
HALF_WAY = [
    {"eventId": "half-done", "status": "DONE"},
    {"eventId": "claimed", "run": {"$exists": True}},
    {"eventId": "event-claimed"},
]


def answer(request):
    if request.webhook_id.startswith("running"):
        threading.Event().wait()
    if request.webhook_id.removeprefix("acme:").startswith(("failed", "retrying")):
        return 500, {}, "the receiver's answer"
    return {"/gone": 410, "/busy": (429, {"Retry-After": "600"}, "")}.get(request.path, 200)


class Recording:
    def __init__(self, release, stack, db, receiver):
        self.is_first = release == "0.1"
        self.stack, self.db, self.receiver = stack, db, receiver
        self.admin, self.outbox = Admin.connect(), Outbox(db)
        self.tokens = {}

    def hook(self, name, tenant="default", admin=None, path=None, **options):
        admin = admin or self.admin.for_tenant(tenant)
        url = self.receiver.url(path or f"/{name}")
        admin.endpoints.add(name, url, secret=SECRET, keys=[name], **options)

    def publish(self, key, *ids, **options):
        for id_ in ids:
            self.outbox.publish(key, {"id": id_}, event_id=id_, **options)

    def wait(self, *ids, **fields):
        def missing():
            return set(ids) - set(self.db.outbox_deliveries.distinct("eventId", fields))

        wait_for(lambda: not missing(), message=lambda: f"{fields} on {missing()}")

    def delivery(self, event_id):
        return self.db.outbox_deliveries.find_one({"eventId": event_id})["_id"]

    def start(self, **env):
        celery = ("celery", "-A", "tasks")
        self.worker = self.stack.run(*celery, "worker", "--hostname=old@sample", **env)
        self.worker.wait_for_log("ready to deliver")
        self.stack.run(*celery, "beat")

    def configure(self):
        admin, broker = self.admin, os.environ["OUTBOX_BROKER_URL"]
        self.hook("hook", headers={"Authorization": "Bearer stored"})
        self.hook("chat", path=SLACK_PATH)
        self.hook("strict", block_on_failure=True)
        self.hook("paused", rate_limit=100)
        self.hook("shared", tenant="acme" if self.is_first else "*")
        self.hook("own", admin=admin.for_tenant("acme").restricted())
        for name in ("gone", "busy", "deleted", "twin"):
            self.hook(name)
        admin.endpoints.rotate_secret("twin", overlap=NEXT_YEAR.total_seconds() / 24)
        admin.exchanges.add("billing", "direct")
        for name in ("hook", "twin"):
            admin.bindings.add("billing", "invoice", endpoint=name)
        admin.queues.add("legacy")
        url = self.receiver.url("/legacy")
        admin.queues.bind("legacy", url, source="events", key="legacy", method="POST")
        admin.endpoints.add_celery("celery", broker, "other.task", queue="other", keys=["celery"])
        admin.endpoints.add_kombu("kombu", broker, "other", keys=["kombu"])
        self.tokens["plain"] = admin.for_tenant("acme").tokens.create("plain").token
        self.paused = ["paused", "deleted", "celery", "kombu"]
        if not self.is_first:
            self.configure_what_0_2_added()
        for name in self.paused:
            admin.endpoints.pause(name)

    def configure_what_0_2_added(self):
        admin, acme = self.admin, self.admin.for_tenant("acme")
        login = {"client_id": "shop", "client_secret": "hunter2"}
        self.hook("oauth", oauth2={"token_url": self.receiver.url("/token")} | login)
        template = '{"id": "{{ payload.id }}", "shaped": true}'
        self.hook("shaped", filter={"id": {"$ne": "filtered"}}, transform=template, timeout=5)
        keys = {"region": "eu-west-1", "access_key_id": "testing", "secret_access_key": "hunter2"}
        admin.endpoints.add_kind(
            "sqs", "sqs", queue_url=f"http://{NOWHERE}/1/q", keys="sqs", **keys
        )
        admin.endpoints.add_kind(
            "kafka", "kafka", bootstrap_servers=NOWHERE, topic="sample-topic", keys="kafka"
        )
        self.paused += ["oauth", "shaped", "sqs", "kafka"]
        admin.event_types.put("customer", "For the portal")
        admin.tenants.set_limits("acme", max_concurrency=60, publish_rate=1000)
        self.tokens["publish"] = acme.tokens.create("publish", scopes=["publish"]).token
        self.tokens["expiring"] = acme.tokens.create("expiring", expires_in="30d").token
        link = acme.tokens.create_portal_link(expires_in="29d", base_url="http://127.0.0.1")
        self.tokens["portal"] = link.token
        portal = admin.acting_for(admin.tokens.verify(link.token), "dashboard")
        self.hook("customer", admin=portal)
        self.hook("staff", tenant="acme")

    def finish_some(self):
        self.start(OUTBOX_MAX_ATTEMPTS=1)
        self.publish("nothing", "unrouted")
        self.db.outbox_events.insert_one({"eventId": "malformed", "routingKey": 5})
        self.publish("hook", "expired", expires_at=datetime.now(UTC) + timedelta(milliseconds=1))
        self.publish("hook", "done", "done-erased", "failed", "failed-erased", "failed-replayed")
        self.publish("invoice", "done-twice", exchange="billing")
        self.publish("strict", "failed-blocker", "blocked", ordering_key="k")
        self.publish("mailer", "mailer-done", "mailer-rejected")
        self.wait("done", "done-erased", "done-twice", "mailer-done", status="DONE")
        self.wait("failed", "failed-erased", "failed-replayed", "failed-blocker", status="FAILED")
        self.wait("mailer-rejected", status="FAILED")
        self.worker.stop()

    def leave_some_waiting(self):
        self.start(OUTBOX_RETRY_INITIAL=1800, OUTBOX_RETRY_MAX=1800)
        now = datetime.now(UTC)
        for name in self.paused:
            self.publish(name, f"{name}-ready")
        self.publish("shaped", "filtered")
        self.publish("paused", "cancelled", "ready-erased")
        self.publish("paused", "ready-first", "ready-second", ordering_key="k")
        self.publish("paused", "cancelled-head", "after-cancelled", ordering_key="c")
        self.publish("paused", "expiring", expires_at=now + SOON)
        self.outbox.publish("paused", b"\x00\xff" * 100, event_id="binary")
        self.publish("hook", "due-soon", not_before=now + SOON)
        self.publish("hook", "due-next-year", not_before=now + NEXT_YEAR)
        self.publish("hook", "retrying-head", "behind-1", "behind-2", ordering_key="k")
        self.publish("shared", "retrying-shared", tenant="acme")
        self.publish("invoice", "retrying-twice", exchange="billing")
        retried = ["hook", "chat", "legacy", "mailer", "ledger", "gone", "busy"]
        for name in retried:
            self.publish(name, f"retrying-{name}" if name not in ("gone", "busy") else name)
        for name in ["own"] if self.is_first else ["own", "customer", "staff"]:
            self.publish(name, f"retrying-{name}", tenant="acme")
        self.wait(*(f"retrying-{name}" for name in retried[:-2]), lastError={"$exists": True})
        self.wait("retrying-head", "retrying-own", "gone", "busy", lastError={"$exists": True})
        self.publish("gone", "after-gone")
        self.publish("busy", "after-busy")
        self.wait("after-gone", "after-busy")
        if not self.is_first:
            self.enqueue("routed")
            query = {"tenant": "outbox.tasks", "status": "ROUTED"}
            wait_for(lambda: self.db.outbox_events.count_documents(query) == 7)

    def enqueue(self, state):
        from celery import chain, chord, group

        from tests.migration.shop_app import run

        def task(name):
            return run.s(label=f"{state}-{name}")

        self.outbox.enqueue(task("single"), event_id=f"{state}-single")
        self.outbox.enqueue(task("countdown").set(countdown=SOON.total_seconds()))
        self.outbox.enqueue(task("first"), ordering_key="k")
        self.outbox.enqueue(task("second"), ordering_key="k")
        self.outbox.enqueue(chain(task("chain-1"), task("chain-2")))
        self.outbox.enqueue(group(task("group-1"), task("group-2")))
        self.outbox.enqueue(chord([task("chord-1"), task("chord-2")], task("chord-body")))

    def crash_amid_work(self):
        self.publish("hook", "running")
        self.publish("hook", "running-head", "behind-running", ordering_key="r")
        self.wait("running", "running-head", run={"$exists": True})
        self.db.command("collMod", "outbox_deliveries", validator={"$nor": HALF_WAY})
        self.publish("hook", "half-done")
        wait_for(lambda: "half-done" in [one.webhook_id for one in self.receiver.requests])
        self.publish("hook", "claimed")
        self.wait("claimed")
        self.publish("hook", "event-claimed")
        wait_for(lambda: self.db.outbox_events.find_one({"eventId": "event-claimed"}).get("outbox"))
        self.stack.kill()
        self.db.command("collMod", "outbox_deliveries", validator={})

    def act_without_workers(self):
        admin = self.admin
        admin.deliveries.replay(self.delivery("failed-replayed"))
        admin.deliveries.cancel(self.delivery("cancelled"))
        admin.deliveries.cancel(self.delivery("cancelled-head"))
        admin.endpoints.delete("deleted")
        self.publish("hook", "pending")
        raw = {"eventId": "raw", "routingKey": "hook", "payload": {"id": "raw"}}
        self.db.outbox_events.insert_one(raw)
        admin.for_tenant("acme").restricted().events.publish("own", {"id": "own"}, event_id="own")
        if not self.is_first:
            for event_id in ("done-erased", "failed-erased", "ready-erased"):
                admin.events.erase_payload(event_id)
            self.hook("late")
            admin.bindings.add("events", "nothing", endpoint="late")
            admin.endpoints.backfill("late")
            self.enqueue("pending")

    def save(self, path):
        about = {"at": datetime.now(UTC), "tokens": self.tokens}
        about |= {"receiver": self.receiver.url(""), "broker": os.environ["OUTBOX_BROKER_URL"]}
        lines = [about]
        for name in sorted(self.db.list_collection_names(filter={"name": {"$regex": "^outbox_"}})):
            lines += [{"collection": name, "index": one} for one in self.db[name].list_indexes()]
            lines += [{"collection": name, "document": one} for one in self.db[name].find()]
        path.write_text("".join(f"{json_util.dumps(line)}\n" for line in lines))


def main(release, folder):
    with Mongod(folder / "mongo") as mongo, Redis(folder) as redis, Receiver() as receiver:
        receiver.respond = answer
        env = {
            "OUTBOX_MONGO_URL": f"{mongo.url}/sample",
            "OUTBOX_BROKER_URL": f"{redis.url}/0",
            "OUTBOX_SECRET_KEY": KEY,
            "OUTBOX_ALLOW_NETWORKS": "127.0.0.0/8",
            "OUTBOX_HANDLERS": "tests.migration.shop_handlers",
            "OUTBOX_POLL_INTERVAL": "0.2",
            "PYTHONPATH": f"{Path.cwd()}{os.pathsep}{ROOT}",
            "RECORDING": "1",
        }
        os.environ.update(env)
        with Stack(folder / "stack", env) as stack, MongoClient(mongo.url) as client:
            recording = Recording(release, stack, client.sample, receiver)
            recording.configure()
            recording.finish_some()
            recording.leave_some_waiting()
            recording.crash_amid_work()
            recording.act_without_workers()
            recording.save(sample_path(release))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
