"""The servers and the receiver that every build shares, and one build's database and processes."""

import itertools
import json
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import redis
from pymongo import MongoClient

from chaos.builds import CHECKOUT
from chaos.relay import Relay
from chaos.stored import SECRET_KEY
from chaos.workload import SECRET
from outbox import Admin
from outbox.local.ports import LOOPBACK, free_port, is_listening
from outbox.local.process import Process
from outbox.settings import Settings

_OPENER = build_opener(ProxyHandler({}))
# Without this option the driver would learn the server's own address, and leave the relay out.
_DIRECTLY = "directConnection=true"


class Rig:
    """Starts the receiver beside a MongoDB and a Redis that are running. `broker_url` is wiped."""

    def __init__(self, folder, mongod, redis_server, broker_url=None):
        self.folder, self.mongod, self.redis = Path(folder), mongod, redis_server
        self.broker_url = broker_url or f"{redis_server.url}/0"
        self._numbers = itertools.count()

    def __enter__(self):
        with ExitStack() as stack:
            port = free_port()
            self.receiver_url = f"http://{LOOPBACK}:{port}"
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

    def process(self, *arguments, build=CHECKOUT, env=()):
        """Return a Python child at default settings, whatever this shell or folder has set."""
        name = f"process-{next(self._numbers)}"
        return Process(
            name,
            [build.python, *map(str, arguments)],
            log_path=self.folder / f"{name}.log",
            env=build.environment(self.folder) | dict(env),
            cwd=self.folder,
        )

    @contextmanager
    def site(self, build=CHECKOUT, **settings):
        with redis.Redis.from_url(self.broker_url) as broker:
            broker.flushdb()
        with ExitStack() as stack:
            stack.callback(self.ask_receiver, "release")
            name = f"bench_{uuid.uuid4().hex[:12]}"
            stack.callback(self.client.drop_database, name)
            yield Site(self, build, self.client[name], settings, stack)


class Site:
    """An empty database, and the processes that one build runs on it until the site is left."""

    def __init__(self, rig, build, db, settings, stack):
        self.rig, self.build, self.db = rig, build, db
        self.workers = []
        self.beat = None
        self._stack = stack
        self._values = {
            "mongo_url": f"{rig.mongod.url}/{db.name}",
            "broker_url": rig.broker_url,
            "secret_key": SECRET_KEY,
            "allow_networks": f"{LOOPBACK}/32",
        } | settings

    @property
    def settings(self):
        return Settings(**self._values)

    def admin(self, tenant="default"):
        """Return the checkout's `Admin`, whichever build the site runs."""
        return self._stack.enter_context(Admin.connect(self.settings, tenant=tenant))

    def run(self, *arguments, env=(), **settings):
        """Start the build's Python with these arguments, and return at once."""
        ours = {f"OUTBOX_{name.upper()}": str(v) for name, v in (self._values | settings).items()}
        ours |= {"BENCH_SECRET": SECRET, "BENCH_RECEIVER": self.rig.receiver_url}
        process = self.rig.process(*arguments, build=self.build, env=ours | dict(env))
        return self._stack.enter_context(process)

    def link(self, delay=0):
        """Return a relay to MongoDB, and the URL that leads through it."""
        port = self.rig.mongod.port
        relay = Relay(f"relay-{uuid.uuid4().hex[:6]}", self.rig.folder, [port], delay)
        self._stack.enter_context(relay)
        return relay, f"mongodb://{LOOPBACK}:{relay.ports[port]}/{self.db.name}?{_DIRECTLY}"

    def add_worker(self, app="tasks", **options):
        name = f"w{len(self.workers)}@bench"
        self.workers.append(self.run("-m", "celery", "-A", app, "worker", "-n", name, **options))
        return self.workers[-1]

    def start(self, workers=2, **options):
        """Add that many workers and a beat, and return once every partition has its poller."""
        for _ in range(workers):
            self.add_worker(**options)
        self.beat = self.run("-m", "celery", "-A", "tasks", "beat")
        for worker in self.workers:
            worker.wait_for_log("ready to deliver")
        wanted = self._values.get("pollers", 1)
        self.beat.wait_until(lambda: len(self.pollers()) == wanted, "bring every poller")
        self._settle()

    def start_baseline(self):
        events = self.db.outbox_events
        events.create_index("status")
        events.create_index("eventId", unique=True)
        worker = self.add_worker("benchmarks.baseline")
        self.beat = self.run("-m", "celery", "-A", "benchmarks.baseline", "beat")
        events.insert_one({"eventId": "a", "routingKey": "a", "payload": "", "status": "PENDING"})
        worker.wait_until(lambda: events.find_one({"status": "DONE"}), "work")
        events.delete_many({})
        self._settle()

    def pollers(self):
        """Return the worker that holds each slot of the poll's lease."""
        lease = self.db.outbox_leases.find_one({"_id": "default:outbox:poll"}) or {}
        now = datetime.now(UTC).replace(tzinfo=None)
        held = [slot["node"] for slot in lease.get("slots", {}).values() if slot["expiresAt"] > now]
        return [w for node in held for w in self.workers if node.endswith(f":{w.pid}")]

    def cpu_seconds(self):
        """Return the CPU time so far by role. "workers" includes the "leader", if there is one."""
        rig = self.rig
        roles = {"workers": self.workers, "MongoDB": [rig.mongod], "Redis": [rig.redis]}
        if len(pollers := self.pollers()) == 1:
            roles["leader"] = pollers
        return {role: cpu_seconds(*processes) for role, processes in roles.items()}

    def megabytes(self):
        """Return the resident memory of the largest worker, in MiB."""
        return max(psutil.Process(worker.pid).memory_info().rss for worker in self.workers) / 2**20

    def _settle(self):
        time.sleep(1.5)  # Start-up work, and the poller's next look at the workers, stay out.
        self.rig.ask_receiver("reset")


def cpu_seconds(*processes):
    """Return the CPU time that the processes and their children have used."""
    used = 0
    for parent in (psutil.Process(process.pid) for process in processes):
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                used += sum(process.cpu_times()[:2])
    return used
