"""Real servers and processes for every test. Under xdist each test process has its own."""

import compileall
import gc
import itertools
import os
import signal
import socket
from contextlib import chdir

import pytest
import redis
from pymongo import MongoClient

from outbox.local.servers import Redis
from outbox.settings import Settings
from tests.support.databases import Databases
from tests.support.dispatching import SECRET_KEY
from tests.support.mongo import DEPLOYMENTS, mongodb
from tests.support.rabbitmq import RabbitMQ
from tests.support.receiver import Receiver
from tests.support.stack import ROOT, STARTUP, Stack

pytest_plugins = ["tests.support.fixtures", "tests.support.queues"]

DEFAULT_PORTS = (27017, 6379, 5672)
MAX_LOGS = 20
REDIS_DATABASES = 256
_redis_databases = itertools.cycle(range(REDIS_DATABASES))


def pytest_addoption(parser):
    parser.addoption("--mongo", choices=DEPLOYMENTS, help="the MongoDB that the tests run on")
    parser.addoption("--seed", type=int, default=1, help="the seed of the randomised tests")
    parser.addoption("--histories", type=int, default=15, help="random histories to try")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, every child process would compile the sources again.
        compileall.compile_dir(ROOT / "outbox", quiet=2)
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    # A shell's background job ignores SIGINT, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in list(os.environ):
        if name.upper().startswith(("OUTBOX_", "CELERY_", "FLOWER_")):
            del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests stay until the end, so the garbage collector need never scan them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"stack", "rabbitmq_server"} & set(item.fixturenames):
            item.add_marker("processes")
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    stack = getattr(item, "funcargs", {}).get("stack")
    if report.failed and stack:
        for process in stack.processes[:MAX_LOGS]:
            report.sections.append((f"log of {process.name}", process.log[-8000:]))
    return report


@pytest.fixture(scope="session", autouse=True)
def _away_from_env_files(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(autouse=True)
def _away_from_real_servers(monkeypatch):
    """A test that falls back on a default URL must not reach the developer's own servers."""
    connect = socket.socket.connect
    refused = []

    def guarded(self, address):
        if isinstance(address, tuple) and address[1] in DEFAULT_PORTS:
            refused.append(address)
            raise ConnectionRefusedError(f"tests stay away from {address}")
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", guarded)
    yield
    assert not refused, "the test used a default URL: give it `settings`"


@pytest.fixture(scope="session")
def mongo_server(pytestconfig):
    with mongodb(pytestconfig.option.mongo) as server:
        yield server


@pytest.fixture(scope="session")
def standalone_mongo_server():
    with mongodb(replica_set=None) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    args = ["--databases", str(REDIS_DATABASES)]
    with Redis(tmp_path_factory.mktemp("redis"), args=args) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server(tmp_path_factory):
    with RabbitMQ(tmp_path_factory.mktemp("rabbitmq")) as server:
        yield server


@pytest.fixture(scope="session")
def databases(mongo_server):
    with MongoClient(mongo_server.url) as client:
        yield Databases(client)


@pytest.fixture
def mongo_url(request, mongo_server, databases):
    """An empty database. For a test that uses `store`, it may be prepared already."""
    with databases.lend(with_indexes="_indexes_wanted" in request.fixturenames) as name:
        yield f"{mongo_server.url}/{name}"


@pytest.fixture
def mongo_client(mongo_url):
    with MongoClient(mongo_url) as client:
        yield client


@pytest.fixture
def db(mongo_client):
    return mongo_client.get_default_database()


@pytest.fixture
def redis_url(redis_server):
    url = f"{redis_server.url}/{next(_redis_databases)}"
    with redis.Redis.from_url(url) as client:
        client.flushdb()
    return url


@pytest.fixture
def outbox_env(mongo_url, redis_url):
    """Short intervals, but timeouts that a loaded machine does not run into by accident."""
    return {
        "OUTBOX_MONGO_URL": mongo_url,
        "OUTBOX_BROKER_URL": redis_url,
        "OUTBOX_SECRET_KEY": SECRET_KEY,
        "OUTBOX_ALLOW_NETWORKS": "127.0.0.0/8",
        "OUTBOX_MONGO_TIMEOUT": "20",
        "OUTBOX_POLL_INTERVAL": "0.2",
        "OUTBOX_LEASE_TIME": "5",
        "OUTBOX_RECOVERY_INTERVAL": "0.5",
        "OUTBOX_RETRY_INITIAL": "0.1",
        "OUTBOX_RETRY_MAX": "0.5",
    }


@pytest.fixture
def settings(outbox_env):
    values = {name.removeprefix("OUTBOX_").lower(): value for name, value in outbox_env.items()}
    return Settings(**values)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def stack(outbox_env, tmp_path):
    with Stack(tmp_path / "stack", outbox_env) as stack:
        yield stack
