"""The servers and the receiver that every build shares, and a build's own processes."""

import itertools
import json
import os
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import redis
from pymongo import MongoClient

from chaos.stored import SECRET_KEY
from chaos.workload import SECRET
from outbox.local.ports import free_port, is_listening
from outbox.local.process import Process
from outbox.local.servers import Mongod, Redis
from outbox.settings import Settings
from outbox.store import Store

ROOT = Path(__file__).parents[1]
_OPENER = build_opener(ProxyHandler({}))


class Rig:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._names = itertools.count()

    def __enter__(self):
        with ExitStack() as stack:
            self.mongod = stack.enter_context(Mongod(self.folder / "mongo", cache_gb=4))
            self.redis = stack.enter_context(Redis(self.folder / "redis"))
            port = free_port()
            self.receiver_url = f"http://127.0.0.1:{port}"
            self.receiver = stack.enter_context(self.process("-m", "benchmarks.receiver", port))
            self.receiver.wait_until(lambda: is_listening(port), "listen")
            self.client = stack.enter_context(MongoClient(self.mongod.url, w="majority"))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def ask_receiver(self, what):
        with _OPENER.open(f"{self.receiver_url}/{what}") as response:
            return json.load(response)

    def process(self, *arguments, env=()):
        """A Python child at default settings, whatever this shell or folder has set."""
        # An installed package starts from cached bytecode, so a checkout must be able to as well.
        ours = ("OUTBOX_", "CELERY_", "PYTHONDONTWRITEBYTECODE")
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        name = f"process-{next(self._names)}"
        return Process(
            name,
            [sys.executable, *map(str, arguments)],
            log_path=self.folder / f"{name}.log",
            env=inherited | {"PYTHONPATH": str(ROOT), **dict(env)},
            cwd=self.folder,
        )

    @contextmanager
    def database(self):
        database = Database(self, f"bench{next(self._names)}")
        try:
            yield database
        finally:
            database.store.close()
            self.client.drop_database(database.db.name)


class Database:
    """An empty database with the settings for it, on which a build can run."""

    def __init__(self, rig, name):
        self.rig = rig
        self.db = rig.client[name]
        self.env = {
            "OUTBOX_MONGO_URL": f"{rig.mongod.url}/{name}",
            "OUTBOX_BROKER_URL": f"{rig.redis.url}/0",
            "OUTBOX_SECRET_KEY": SECRET_KEY,
            "OUTBOX_ALLOW_NETWORKS": "127.0.0.1/32",
        }
        self.settings = Settings(**{name[7:].lower(): text for name, text in self.env.items()})
        self.store = Store.connect(self.settings)

    @contextmanager
    def outbox(self, workers=2, **env):
        """Yields the processes by role, once a leader is polling."""
        with self._celery("tasks", workers, env) as (running, beat):
            for worker in running:
                worker.wait_for_log("ready to deliver")
            beat.wait_until(lambda: any("elected" in w.log for w in running), "bring a leader")
            running.sort(key=lambda worker: "elected" not in worker.log)
            yield self._settled(dict(zip(("leader", "worker"), running, strict=False), beat=beat))

    @contextmanager
    def baseline(self):
        self.db.outbox_events.create_index("status")
        self.db.outbox_events.create_index("eventId", unique=True)
        env = {"BENCH_SECRET": SECRET, "BENCH_RECEIVER": self.rig.receiver_url}
        with self._celery("benchmarks.baseline", 1, env) as ((worker,), beat):
            warm_up = {"eventId": "warm", "routingKey": "up", "payload": "", "status": "PENDING"}
            self.db.outbox_events.insert_one(warm_up)
            worker.wait_until(lambda: self.db.outbox_events.find_one({"status": "DONE"}), "work")
            self.db.outbox_events.delete_many({})
            yield self._settled({"worker": worker, "beat": beat})

    def _settled(self, processes):
        time.sleep(2)  # start-up work, and the leader's first look at the workers, stay out of it
        self.rig.ask_receiver("reset")
        rig = self.rig
        return processes | {"MongoDB": rig.mongod, "Redis": rig.redis, "receiver": rig.receiver}

    @contextmanager
    def _celery(self, app, workers, env):
        with redis.Redis.from_url(self.rig.redis.url) as broker:
            broker.flushall()
        with ExitStack() as stack:

            def start(*command):
                process = self.rig.process("-m", "celery", "-A", app, *command, env=self.env | env)
                return stack.enter_context(process)

            yield [start("worker", "-n", f"w{n}@bench") for n in range(workers)], start("beat")


def cpu_seconds(processes):
    """By role, with each one's children."""
    used = {}
    for role, process in processes.items():
        parent = psutil.Process(process.pid)
        used[role] = sum(sum(p.cpu_times()[:2]) for p in (parent, *parent.children(True)))
    return used


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6
