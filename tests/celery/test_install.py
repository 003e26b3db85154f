"""`install(app)` on real workers, and handlers that use the application's tasks."""

import errno
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import requests
from celery import Celery

from outbox import ConfigurationError, children
from outbox.celery import install, installing
from outbox.celery.installing import settings_for
from outbox.endpoints.handler import celery_app
from outbox.local.ports import free_port, is_listening
from tests.support.celery_state import celery_state  # noqa: F401
from tests.support.dispatching import count
from tests.support.processes import descendants, wait_until_gone
from tests.support.stack import READY
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("celery_state")
QUICK = {"OUTBOX_CLAIM_TIMEOUT": 6, "OUTBOX_REQUEST_TIMEOUT": 5}


@pytest.fixture
def app(redis_url):
    """The producer's view of the project, which knows its tasks only by name."""
    with Celery("project", broker=redis_url, set_as_current=False) as app:
        app.conf.task_routes = {"routed": {"queue": "special"}}
        yield app


@pytest.fixture
def project(stack):
    """Starts the project's worker. Its environment names neither of the outbox's servers."""
    shutil.copy(Path(__file__).with_name("project.py"), stack.folder)
    stack.env["APP_BROKER"] = stack.env["OUTBOX_BROKER_URL"]
    stack.env["APP_MONGO"] = stack.env["OUTBOX_MONGO_URL"]

    def start(*options, **env):
        command = ("celery", "-A", "project", "worker", "-Q", "celery,special", "-l", "INFO")
        env = {"OUTBOX_BROKER_URL": None, "OUTBOX_MONGO_URL": None} | env
        return stack.run(*command, *options, **env)

    return start


def noted(db, what, **fields):
    return wait_for(lambda: db.notes.find_one({"what": what, **fields}), message=what)


def test_a_prefork_worker_runs_the_outbox_beside_its_own_tasks(db, outbox, app, stack, project):
    worker, port = project("-c", "2", **QUICK), free_port()
    address = ("--address=127.0.0.1", f"--port={port}")
    flower = stack.run("celery", "-A", "project", "flower", *address, FLOWER_UNAUTHENTICATED_API=1)
    flower.wait_until(lambda: is_listening(port), "listen")
    worker.wait_for_log(READY)

    task_id = outbox.enqueue(app.signature("routed", (1, 2)) | app.signature("routed"))
    assert noted(db, "routed", id=task_id)["args"] == [2]
    assert db.notes.distinct("queue") == ["special"]
    outbox.publish("delay", event_id="from a handler")
    noted(db, "shared", value="from a handler")

    app.send_task("patient")
    outbox.publish("hold", event_id="evt_held")
    noted(db, "holding"), noted(db, "patient began")

    def active():
        replies = app.control.inspect(timeout=10, limit=1).active() or {}
        return {task["name"]: task["args"][:1] for tasks in replies.values() for task in tasks}

    wait_for(lambda: active() == {"patient": [], "outbox.deliver": ["evt_held"]})
    db.notes.insert_one({"what": "let go"})
    http = requests.Session()
    http.trust_env = False

    def shown(**query):
        return http.get(f"http://127.0.0.1:{port}/api/tasks", params=query).json().values()

    wait_for(lambda: [task["state"] for task in shown(search="evt_held")] == ["SUCCESS"])
    assert len(shown(taskname="outbox.poll")) <= 1
    assert "outbox.poll[" not in worker.log

    # A crash of the outbox's process spares the task that is running.
    outbox.publish("crash")
    worker.wait_for_log("the outbox's process ended with code -9")
    noted(db, "shared", value="from the isolated handler")
    processes = descendants(worker.pid)
    worker.signal(signal.SIGTERM)
    db.notes.insert_one({"what": "go on"})
    assert worker.wait() == 0
    wait_until_gone(processes)
    for once in ("patient began", "patient ended", "worker_ready"):
        assert db.notes.count_documents({"what": once}) == 1
    assert "outbox.worker] stopped" in worker.log


@pytest.mark.parametrize(
    "pool",
    ["solo", *(pytest.param(pool, marks=pytest.mark.compat) for pool in ("threads", "prefork"))],
)
def test_tasks_wait_for_a_worker_with_the_app_which_leaves_no_orphan(
    db, outbox, app, start, project, pool
):
    (standalone,) = start(OUTBOX_LEASE_TIME=300)  # A lease that a stall ends is a warning too.
    task_ids = [outbox.enqueue(app.signature("routed", (n,))) for n in range(20)]
    wait_for(lambda: db.outbox_deliveries.count_documents({}) == 20)
    assert count(db.outbox_events, "UNROUTED") == count(db.outbox_events, "DONE") == 0

    worker = project("--pool", pool, "-c", "1")
    wait_for(lambda: sorted(db.notes.distinct("id")) == sorted(task_ids))
    assert db.outbox_deliveries.count_documents({"failures": {"$gt": 0}}) == 0
    assert "WARNING" not in standalone.log
    children = descendants(worker.pid)
    (child,) = [each for each in children if "outbox.celery.embedded" in each.cmdline()]
    worker.signal(signal.SIGKILL)
    wait_until_gone([child])


@pytest.mark.compat
def test_an_app_on_rabbitmq(db, outbox, app, project, rabbitmq_server):
    worker = project("--pool", "threads", APP_BROKER=rabbitmq_server.url)
    noted(db, "routed", id=outbox.enqueue(app.signature("routed")))
    outbox.publish("delay", event_id="e")
    noted(db, "shared", value="e")
    processes = descendants(worker.pid)
    assert worker.stop() == 0
    wait_until_gone(processes)


@pytest.mark.parametrize("options", ["", "(queue='mail')"])
def test_a_handler_on_a_standalone_worker_never_loses_a_task(db, outbox, stack, start, options):
    """The application's own `tasks` is not on the path until the handlers load."""
    folder = stack.folder / "application"
    folder.mkdir()
    (folder / "tasks.py").write_text(
        f"from celery import shared_task\n@shared_task{options}\ndef mail(): pass\n"
    )
    (folder / "hooks.py").write_text(
        "from outbox import handler\nfrom tasks import mail\n"
        "handler('mail', keys='a')(lambda event: mail.delay())\n"
    )
    outbox.publish("a", event_id="e")
    start(OUTBOX_HANDLERS="hooks", OUTBOX_HANDLER_PATH=folder, OUTBOX_MAX_ATTEMPTS=1)
    event = wait_for(lambda: db.outbox_events.find_one({"status": "FAILED"}))
    assert "tasks.mail cannot be sent, because this worker does not have your" in event["lastError"]


def test_a_restart_that_fails_is_tried_again_and_never_reaches_the_workers_loop(monkeypatch):
    """Celery takes an OSError from a timer for a lost broker, or for a reason to stop."""
    crashed, running = Mock(**{"poll.return_value": -9}), Mock(**{"poll.return_value": None})
    popen = Mock(side_effect=[crashed, OSError(errno.ENOMEM, "out of memory"), running])
    monkeypatch.setattr(children, "subprocess", Mock(Popen=popen))
    monkeypatch.setattr(installing, "_RESTART_SECONDS", (0.001, 0.001))
    step = installing.OutboxProcess(None)
    step._launch = None
    step._spawn()
    wait_for(lambda: step._restart_if_ended() or step._process is running)
    step._pipe.close()


def test_a_hand_over_waits_for_the_brokers_word_on_a_pool_that_was_opened_earlier(app):
    install(app)
    app.conf.broker_transport_options = {}
    app.send_task("sent while a module is imported")
    celery_app.prepare_process(settings_for(app)[0])
    with app.producer_or_acquire() as producer:
        assert producer.connection.transport_options["confirm_publish"]


def test_install_changes_no_setting_and_names_mistakes(monkeypatch):
    app = Celery("shop", broker=["redis://a/1", "redis://b/1"], set_as_current=False)
    before = dict(app.conf)
    install(app, lease_time=20)
    assert dict(app.conf) == before
    settings, shared = settings_for(app)
    assert settings.lease_time == 20
    assert settings.broker_url.get_secret_value() == "redis://a/1;redis://b/1"
    assert "broker_transport_options" in shared
    with pytest.raises(ConfigurationError, match="LEASE_TIM"):
        install(app, lease_tim=20)
    with pytest.raises(ConfigurationError, match="takes your Celery app"):
        install("shop")

    app.conf.broker_url = "sqs://key:secret@"
    with pytest.raises(ConfigurationError, match=r"broker is sqs, .* set OUTBOX_BROKER_URL$"):
        settings_for(app)
    monkeypatch.setenv("OUTBOX_BROKER_URL", "redis://c/0")
    settings, shared = settings_for(app)
    assert settings.broker_url.get_secret_value() == "redis://c/0"
    assert "broker_transport_options" not in shared
