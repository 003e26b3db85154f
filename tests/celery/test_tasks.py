"""Enqueued tasks on real workers of the application, through the faults that lose Celery's own."""

import os
import signal

import pytest
import redis
from celery import chord
from kombu import Producer

from outbox.celery.transport.connection import connect, task_queue
from outbox.model.tasks import digest
from tests.celery.test_install import app, noted, project  # noqa: F401
from tests.support.celery_state import celery_state  # noqa: F401
from tests.support.dispatching import count
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("celery_state")
QUICK = {"OUTBOX_CLAIM_TIMEOUT": 4, "OUTBOX_REQUEST_TIMEOUT": 3, "OUTBOX_RECOVERY_INTERVAL": 0.5}


def ended(db, task_id):
    query = {"eventId": task_id, "status": {"$in": ["DONE", "FAILED"]}}
    return wait_for(lambda: db.outbox_deliveries.find_one(query), message=f"{task_id} to end")


def runs(db, name):
    return list(db.notes.find({"what": "began", "name": name}))


def most_at_once(db, prefix):
    level = most = 0
    for note in db.notes.find({"name": {"$regex": f"^{prefix}"}}).sort("$natural"):
        level += 1 if note["what"] == "began" else -1
        most = max(most, level)
    return most


def test_a_prefork_worker_loses_no_task(db, outbox, app, project, redis_url):  # noqa: F811
    def step(name, task="step", **kwargs):
        return app.signature(task, kwargs={"name": name, **kwargs})

    unknown = outbox.enqueue(step("unknown", "of_the_next_release"))
    worker = project("-c", "3", **QUICK)

    # The pool's process dies: in a chain, after a transaction's commit, and with rerun=False.
    chain = (step("a") | step("b", dies=True) | step("c")).on_error(step("errback"))
    outbox.enqueue(chain)
    outbox.enqueue(app.signature("charge") | step("receipt"))
    errback = step("once failed").set(immutable=True)
    once = outbox.enqueue(step("once", "once", dies=True).on_error(errback))
    assert noted(db, "ended", name="c")["args"] == ["b"]
    assert [len(runs(db, name)) for name in ("a", "b", "c", "errback")] == [1, 2, 1, 0]
    assert noted(db, "ended", name="receipt")["args"] == ["charged"]
    assert db.accounts.find_one()["cents"] == 100
    assert "rerun=False" in ended(db, once)["lastError"]
    noted(db, "ended", name="once failed")
    assert len(runs(db, "once")) == 1

    # Celery's own ways to end a task.
    late = outbox.enqueue(step("late", until="never").set(time_limit=1))
    expired = outbox.enqueue(step("expired").set(expires=0))
    assert "TimeLimitExceeded" in ended(db, late)["lastError"]
    assert (ended(db, expired)["reason"], runs(db, "expired")) == ("expired", [])

    # A cap holds over two queues, and an ordering key over two task names.
    for number in range(6):
        outbox.enqueue(
            step(f"capped {number}", "capped").set(queue=("celery", "special")[number % 2])
        )
        outbox.enqueue(step(f"in line {number}", ("step", "once")[number % 2]), ordering_key="k")
    wait_for(lambda: db.notes.count_documents({"what": "ended", "name": {"$regex": r"\d"}}) == 12)
    assert most_at_once(db, "capped") == most_at_once(db, "in line") == 1
    in_line = db.notes.find({"what": "began", "name": {"$regex": "^in line"}})
    assert [note["name"][-1] for note in in_line] == list("012345")

    # Three tasks outlast their claims' first expiry and a wiped broker, while others wait.
    held = [outbox.enqueue(step(f"held {n}", until="go on")) for n in range(3)]
    wait_for(lambda: all(runs(db, f"held {n}") for n in range(3)))
    waiting = [outbox.enqueue(step("waiting")) for _ in range(5)]
    first = db.outbox_deliveries.find_one({"eventId": held[0]})["claimExpiresAt"]
    redis.Redis.from_url(redis_url).flushdb()
    wait_for(
        lambda: db.outbox_pulses.find_one({"_id": {"$regex": "recover"}, "at": {"$gt": first}})
    )
    assert len(runs(db, "held 0")) == 1

    # The whole worker dies, and the next release has the unknown task.
    worker.kill()
    db.notes.insert_one({"what": "go on"})
    assert db.outbox_deliveries.find_one({"eventId": unknown})["status"] == "PENDING"
    worker = project("-c", "2", NEXT_RELEASE=1, **QUICK)
    assert {ended(db, one)["status"] for one in (*held, *waiting, unknown)} == {"DONE"}
    assert (len(runs(db, "held 0")), len(runs(db, "waiting"))) == (2, 5)

    # A warm shutdown lets a task finish, and records that.
    last = outbox.enqueue(step("last", until="stopping"))
    noted(db, "began", name="last")
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")
    db.notes.insert_one({"what": "stopping"})
    assert worker.wait() == 0
    assert db.outbox_deliveries.find_one({"eventId": last})["status"] == "DONE"


def test_odd_messages_take_no_room_and_a_lost_broker_repeats_no_task(
    db,
    outbox,
    settings,
    app,  # noqa: F811
    project,  # noqa: F811
    redis_url,
):
    def enqueue(name, **kwargs):
        return outbox.enqueue(app.signature("step", kwargs={"name": name, **kwargs}))

    stale = b'[["event", "delivery", "token"], {}, {}]'
    with connect(settings) as connection:
        queue = task_queue(settings, f"{digest('celery')}.deliver").name
        for body in (stale, stale, b"[[1, 2, 3]]", b"no JSON"):
            Producer(connection).publish(body, exchange="", routing_key=queue)
    worker = project("-c", "2")
    both = [enqueue(name, until="go on") for name in "ab"]
    processes = [noted(db, "began", name=name)["pid"] for name in "ab"]
    assert worker.log.count("dropping a malformed message") == 2
    db.notes.insert_one({"what": "go on"})
    assert {ended(db, one)["status"] for one in both} == {"DONE"}

    # The task is written to a process that cannot accept it before the connection is lost.
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    late = enqueue("late")
    worker.wait_for_log(f"[{late}] received")
    with redis.Redis.from_url(redis_url) as client:
        client.client_kill_filter(_type="normal")
    worker.wait_for_log("Connection to broker lost")
    for pid in processes:
        os.kill(pid, signal.SIGCONT)
    assert (ended(db, late).get("crashes"), len(runs(db, "late"))) == (None, 1)


def test_a_hook_that_raises_does_not_keep_a_thread_pools_place(db, outbox, app, project):  # noqa: F811
    clumsy = outbox.enqueue(app.signature("clumsy"), ordering_key="k")  # It lacks its argument.
    behind = outbox.enqueue(app.signature("step", kwargs={"name": "behind"}), ordering_key="k")
    project("--pool", "threads", "-c", "1")
    assert "ZeroDivisionError" in ended(db, clumsy)["lastError"]
    assert ended(db, behind)["status"] == "DONE"


@pytest.mark.compat
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_chord_survives_a_wiped_broker(db, outbox, app, project, mongo_url, redis_url, pool):  # noqa: F811
    app.conf.result_backend = mongo_url
    members = [app.signature("step", kwargs={"name": f"m{n}", "until": "go on"}) for n in range(40)]
    outbox.enqueue(chord(members, app.signature("step", kwargs={"name": "body"}), app=app))
    project("--pool", pool, "-c", "2", APP_BACKEND=mongo_url, **QUICK)
    noted(db, "began")
    client = redis.Redis.from_url(redis_url)
    client.flushdb()
    db.notes.insert_one({"what": "go on"})
    assert noted(db, "ended", name="body")["args"] == [[f"m{n}" for n in range(40)]]
    wait_for(lambda: count(db.outbox_events, "DONE") == 42)
    assert db.notes.count_documents({"what": "began"}) == 41


@pytest.mark.compat
def test_an_app_whose_broker_is_sqlalchemy(db, outbox, app, stack, project, redis_url):  # noqa: F811
    stack.env["APP_BROKER"] = f"sqla+sqlite:///{stack.folder / 'broker.db'}"
    project("--pool", "solo", OUTBOX_BROKER_URL=redis_url)
    noted(db, "routed", id=outbox.enqueue(app.signature("routed")))
    noted(db, "routed", id=outbox.enqueue(app.signature("routed"), track=False))
