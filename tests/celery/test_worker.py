"""Starting `celery -A tasks worker`, and what Flower shows of it."""

import json
import socket
import threading
import uuid
from urllib.parse import quote

import psutil
import pytest
import requests
from opentelemetry.sdk.trace import TracerProvider
from pymongo import MongoClient

from outbox import Outbox
from outbox.celery.transport.publisher import KombuPublisher
from outbox.manage import Admin
from tests.support.dispatching import SECRET, count, in_turn
from tests.support.waiting import wait_for


def test_a_standalone_mongod_is_polled_and_the_log_says_so(
    standalone_mongo_server, settings, receiver, start
):
    url = f"{standalone_mongo_server.url}/test_{uuid.uuid4().hex}"
    (worker,) = start(OUTBOX_MONGO_URL=url, OUTBOX_ENVIRONMENT="staging")
    assert "the lease is staging:outbox:poll" in worker.log
    worker.wait_for_log("falling back to polling")
    with Admin.connect(settings.changed(mongo_url=url)) as admin:
        admin.endpoints.add("hook", receiver.url(), keys=["#"])
    with MongoClient(url) as client:
        db = client.get_default_database()
        for event_id in "123":
            Outbox(db).publish("a", event_id=event_id, ordering_key="k")
        wait_for(lambda: count(db.outbox_events, "DONE") == 3)
    assert [request.webhook_id for request in receiver.requests] == ["1", "2", "3"]


def test_an_insert_wakes_the_leader_between_ticks(
    db, settings, outbox, receiver, add_endpoint, stack
):
    add_endpoint()
    worker = stack.worker(OUTBOX_POLL_INTERVAL="1h", OUTBOX_LEASE_TIME="2h")
    KombuPublisher(settings).tick()
    worker.wait_for_log("elected")
    # Only the next poll is sure to find an event that is inserted while the stream opens.
    stream = {"ns": db.outbox_events.full_name, "cursor.tailable": True}
    stages = [{"$currentOp": {"idleCursors": True}}, {"$match": stream}]
    wait_for(lambda: list(db.client.admin.aggregate(stages)), message="the change stream")
    for number in (1, 2, 3):
        event_id = outbox.publish("a")
        assert receiver.wait_for(number)[-1].webhook_id == event_id
        wait_for(lambda: count(db.outbox_events, "DONE") == len(receiver.requests))


@pytest.mark.parametrize(
    ("arguments", "env", "named"),
    [
        ([], {"OUTBOX_LEASE_TIME": "soon"}, "OUTBOX_LEASE_TIME: 'soon' is not a duration"),
        ([], {"OUTBOX_HANDLERS": "nowhere"}, "OUTBOX_HANDLERS names 'nowhere'"),
        (["--pool", "processes", "-c", "1"], {}, "leave out --pool"),
    ],
)
def test_a_worker_that_cannot_work_says_why_and_exits(stack, arguments, env, named):
    worker = stack.run("celery", "-A", "tasks", "worker", *arguments, **env)
    assert worker.wait() == 2
    assert named in worker.log
    assert "Traceback" not in worker.log


def test_a_newer_format_is_refused_and_left_alone(db, stack):
    db.outbox_meta.insert_one({"_id": "format", "version": 99})
    worker = stack.worker()
    assert worker.wait() == 2
    assert "format version 99" in worker.log
    assert db.list_collection_names() == ["outbox_meta"]


def test_flower_shows_each_attempt_and_nothing_private(
    db, outbox, receiver, add_endpoint, stack, start
):
    add_endpoint(headers={"Authorization": "Bearer hush-header"})
    receiver.respond = in_turn((500, {}, b"hush-response"), 200)
    flower = stack.flower(FLOWER_UNAUTHENTICATED_API="true")
    (worker,) = start(
        OUTBOX_LOG_FORMAT="json", CELERY_BROKER_URL="memory://", CELERY_BROKER_READ_URL="memory://"
    )
    http = requests.Session()
    http.trust_env = False

    def tasks(**query):
        return http.get(f"{flower.url}/api/tasks", params=query).json()

    wait_for(lambda: tasks(taskname="outbox.poll"))
    outbox.publish("order.paid", {"card": "hush-payload"}, event_id="evt_find_me")

    def states():
        return sorted(task["state"] for task in tasks(search="evt_find_me").values())

    wait_for(lambda: states() == ["FAILURE", "SUCCESS"])
    found = tasks(search="evt_find_me")
    assert {task["name"] for task in found.values()} == {"outbox.deliver"}
    assert {task["exception"] for task in found.values()} == {"HTTP 500", None}
    pages = [http.get(f"{flower.url}/task/{quote(task_id)}") for task_id in found]
    pages.append(http.get(f"{flower.url}/api/workers", params={"refresh": 1}))
    assert all(page.ok for page in pages)
    shown = json.dumps(tasks()) + "".join(page.text for page in pages) + worker.log
    assert all(text not in shown for text in ("hush", SECRET, stack.env["OUTBOX_SECRET_KEY"]))
    listening = psutil.Process(flower.pid).net_connections()
    assert {c.laddr.ip for c in listening if c.status == "LISTEN"} == {"127.0.0.1"}

    lines = [json.loads(line) for line in worker.log.splitlines() if line.startswith("{")]
    (failure,) = (line for line in lines if "eventId" in line)
    assert (failure["eventId"], failure["endpoint"], failure["attempt"]) == (
        "evt_find_me",
        "hook",
        1,
    )


def test_the_producers_trace_reaches_the_receiver(outbox, drain, receiver, add_endpoint):
    add_endpoint()
    with TracerProvider().get_tracer("shop").start_as_current_span("checkout") as span:
        outbox.publish("a")
    drain()
    trace_id = receiver.requests[0].headers["traceparent"].split("-")[1]
    assert int(trace_id, 16) == span.get_span_context().trace_id


def test_a_worker_shows_what_it_delivers_and_not_its_idle_ticks(
    db, outbox, receiver, add_endpoint, stack
):
    add_endpoint()
    release = threading.Event()
    receiver.respond = lambda request: release.wait(120) and 200
    options = ("--pool", "prefork", "--concurrency", 2, "--loglevel", "INFO")
    worker = stack.run(
        "celery",
        "-A",
        "outbox",
        "worker",
        *options,
        OUTBOX_REQUEST_TIMEOUT=120,
        OUTBOX_CLAIM_TIMEOUT=200,
    )
    stack.beat()
    outbox.publish("a", event_id="evt_slow")
    receiver.wait_for(1)
    node = f"celery@{socket.gethostname()}"
    asking = stack.run("celery", "-A", "outbox", "inspect", "active", "-t", 60, "-d", node)
    assert asking.wait() == 0
    release.set()
    assert "'name': 'outbox.deliver'" in asking.log
    assert "'args': ['evt_slow'" in asking.log
    assert "--pool does not apply to deliveries" in worker.log
    assert "--concurrency does not apply to deliveries" in worker.log
    assert "Task outbox." not in worker.log
