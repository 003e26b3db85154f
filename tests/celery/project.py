"""An application with a Celery app of its own. Tests copy this file to their folder."""

import logging.config
import os
import signal
import time
from functools import cache

from celery import Celery, shared_task, signals
from pymongo import MongoClient

from outbox import handler
from outbox.celery import install, transaction

logging.config.dictConfig({"version": 1, "loggers": {"celery": {}}})  # it disables all others

app = Celery("project", broker=os.environ["APP_BROKER"], backend=os.environ.get("APP_BACKEND"))
app.conf.task_routes = {"routed": {"queue": "special"}}
app.conf.broker_channel_error_retry = True
install(app, mongo_url=os.environ["APP_MONGO"])


@cache
def database(pid):
    return MongoClient(os.environ["APP_MONGO"]).get_default_database()


def note(what, **fields):
    database(os.getpid()).notes.insert_one({"what": what, **fields})


def wait_for_note(what):
    while not database(os.getpid()).notes.find_one({"what": what}):
        time.sleep(0.05)


@app.task(name="routed", bind=True)
def routed(self, *args):
    note("routed", args=args, id=self.request.id, queue=self.request.delivery_info["routing_key"])
    return len(args)


@shared_task(name="shared")
def shared(value):
    note("shared", value=value)


@app.task(name="patient")
def patient():
    note("patient began")
    wait_for_note("go on")
    note("patient ended")


def step(*args, name, dies=False, until=None):
    is_first = not database(os.getpid()).notes.find_one({"what": "began", "name": name})
    note("began", name=name, pid=os.getpid())
    if dies and is_first:
        os.kill(os.getpid(), signal.SIGKILL)
    if until:
        wait_for_note(until)
    note("ended", name=name, args=args)
    return name


app.task(step, name="step")
app.task(step, name="once", outbox={"rerun": False})
app.task(step, name="capped", outbox={"max_concurrency": 1})
app.task(step, name="clumsy", on_failure=lambda *_: 1 / 0)
if "NEXT_RELEASE" in os.environ:
    app.task(step, name="of_the_next_release")


@app.task(name="charge", on_success=lambda *_: step(name="after the commit", dies=True))
def charge():
    db = database(os.getpid())
    with transaction(db.client) as session:
        db.accounts.update_one({}, {"$inc": {"cents": 100}}, upsert=True, session=session)
    return "charged"


@signals.worker_ready.connect
def ready(**_):
    note("worker_ready")


@handler("delay", keys="delay")
def delay(event):
    shared.delay(event.event_id)


@handler("hold", keys="hold")
def hold(event):
    note("holding")
    wait_for_note("let go")


@handler("crash", keys="crash")
def crash(event):
    if event.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    shared.delay("from the isolated handler")
