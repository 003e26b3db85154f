import os
import signal
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
import redis
from pymongo import MongoClient

from outbox.leader import MemoryLeases, MongoLeases, RedisLeases
from tests.leader.contender import connect
from tests.leader.fixtures import *  # noqa: F403
from tests.leader.fixtures import SLOW_SERVERS


@pytest.fixture(scope="session")
def lease_db(mongo_server):
    """Shared, because each test has an election name of its own."""
    with MongoClient(mongo_server.url) as client:
        yield client["leader_tests"]


@pytest.fixture
def name():
    return f"job-{uuid.uuid4().hex}"


@pytest.fixture(params=["memory", "mongo", "redis", "sqlite", "etcd", *SLOW_SERVERS])
def backend(request):
    if request.param == "memory":
        yield MemoryLeases()
    elif request.param == "mongo":
        yield MongoLeases(request.getfixturevalue("lease_db"), timeout=60)
    elif request.param == "redis":
        with redis.Redis.from_url(
            request.getfixturevalue("redis_url"), socket_timeout=60
        ) as client:
            yield RedisLeases(client)
    else:
        yield connect(request.getfixturevalue(f"{request.param}_server").url, timeout=60)


@pytest.fixture
def spawn(tmp_path):
    """Start Python with the given arguments. What it prints is in `process.output`."""
    started = []

    def start(*args, env=None, cwd=None):
        output = tmp_path / f"{len(started)}.log"
        with output.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, args)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )
        process.output = output
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def clock(monkeypatch):
    """Stop the holder's and the in-process backend's clock. Move it with `clock.now += 1`."""
    clock = SimpleNamespace(now=1000.0)
    for module in ("lease", "term", "backends.memory"):
        monkeypatch.setattr(f"outbox.leader.{module}.monotonic", lambda: clock.now)
    for module in ("lease", "term"):
        monkeypatch.setattr(f"outbox.leader.{module}.MAX_SLEEP_SECONDS", 0.005)
    return clock
