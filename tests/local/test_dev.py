import re
import signal
import socket
import textwrap
from contextlib import closing

import pytest
import requests
from dotenv import dotenv_values
from pymongo import MongoClient

from outbox.local.ports import free_port
from tests.support.processes import descendants, wait_until_gone
from tests.support.stack import STARTUP, Stack
from tests.support.waiting import wait_for

RUNNING = "The worker's log follows"
HANDLER = """
from pathlib import Path
from outbox import handler

@handler("ledger", keys=["order.*"])
def book(event):
    Path(__file__).with_name("booked").touch()
"""


@pytest.fixture
def stack(application):
    """A shell in the user's folder."""
    with Stack(application, {"PYTHONPATH": f".:{STARTUP}"}) as stack:
        yield stack


def run_dev(stack, **env):
    return stack.run("outbox", "dev", "--port", free_port(), "--flower-port", free_port(), **env)


def start_dev(stack, **env):
    dev = run_dev(stack, **env)
    dev.wait_for_log(RUNNING)
    return dev


def publish_as_printed(stack, dev):
    code = re.search(r"from Python:\n(.*)Or from any", dev.log, re.DOTALL)[1]
    assert stack.run("python", "-c", textwrap.dedent(code)).wait() == 0


def test_dev_delivers_keeps_its_data_and_leaves_no_process(stack, application, receiver):
    (application / "ledger.py").write_text(HANDLER)
    (application / ".env").write_text("OUTBOX_HANDLERS=ledger\nOUTBOX_LOG_LEVEL=ERROR\n")
    shared = application / ".outbox/dev.env"
    dev = start_dev(stack)
    first = dotenv_values(shared)
    api, flower = re.findall(r"(?:API|Flower) +(http://\S+)", dev.log)
    family = descendants(dev.pid)

    assert shared.stat().st_mode & 0o777 == 0o600
    assert first["OUTBOX_SECRET_KEY"] not in dev.log
    listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert requests.get(flower).ok
    wait_for(lambda: requests.get(f"{api}/healthz").ok)
    second = stack.run("outbox", "dev")
    assert (second.wait(), "already runs" in second.log) == (1, True)

    add = stack.run("outbox", "endpoint", "add", "shop", receiver.url(), "--key", "order.*")
    assert add.wait() == 0
    publish_as_printed(stack, dev)
    assert receiver.wait_for(1)[0].json() == {"total": 1990}
    wait_for((application / "booked").exists)
    dev.signal(signal.SIGINT)
    assert dev.wait() == 0
    wait_until_gone(family)

    # Our own URL, copied into the environment, still means our own server.
    dev = start_dev(stack, OUTBOX_MONGO_URL=first["OUTBOX_MONGO_URL"])
    assert dotenv_values(shared) == first
    publish_as_printed(stack, dev)
    receiver.wait_for(2)
    with MongoClient(first["OUTBOX_MONGO_URL"]) as client:
        assert client.outbox.orders.count_documents({}) == 2
    family = descendants(dev.pid)
    dev.signal(signal.SIGKILL)
    wait_until_gone(family)


def test_dev_uses_named_servers_and_ends_when_a_child_dies(stack, application, outbox_env, db):
    dev = start_dev(stack, **outbox_env)
    family = descendants(dev.pid)
    assert not {"mongod", "redis-server"} & {process.name() for process in family}
    assert "outbox_events" in db.list_collection_names()
    assert "OUTBOX_MONGO_URL" not in dotenv_values(application / ".outbox/dev.env")

    next(process for process in family if process.cmdline()[-1] == "beat").kill()
    assert dev.wait() == 1
    assert "beat.log:\n" in dev.log
    assert dev.log.endswith("beat ended with code -9: its log is above\n")
    wait_until_gone(family)


def test_dev_names_a_broker_that_is_away_without_its_password(stack, mongo_url):
    port = free_port()
    broker = f"redis://:hunter2@127.0.0.1:{port}/0"
    dev = run_dev(stack, OUTBOX_MONGO_URL=mongo_url, OUTBOX_BROKER_URL=broker)
    assert dev.wait() == 2
    assert f"the broker redis://127.0.0.1:{port}/0 cannot be reached" in dev.log
    assert "hunter2" not in dev.log


def test_dev_refuses_a_chosen_port_that_is_taken(stack):
    with closing(socket.create_server(("127.0.0.1", 0))) as taken:
        dev = stack.run("outbox", "dev", "--port", taken.getsockname()[1])
        assert dev.wait() == 2
    assert "is in use" in dev.log
