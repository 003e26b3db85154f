"""The deployment under test, on loopback: MongoDB, Redis, three nodes and the receiver."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pymongo import MongoClient
from pymongo.errors import PyMongoError

from chaos.stored import SECRET_KEY, NewWebhook, add_webhooks
from chaos.workload import CRASH_CODE, ROUTES, WEBHOOKS
from outbox.errors import OutboxError
from outbox.leader import MongoLeases
from outbox.local.nodes import WORKER_READY
from outbox.local.ports import free_port, is_listening
from outbox.local.process import Process
from outbox.local.servers import Redis, ReplicaSet
from outbox.settings import Settings

T = TypeVar("T")

NODES = 3
# These times are far below the defaults, so that a fault of a few seconds outlasts them all.
TIMING = {
    "poll_interval": 0.5,
    "lease_time": 3,
    "request_timeout": 4,
    "claim_timeout": 6,
    "recovery_interval": 1,
    "broker_timeout": 2,
    "retry_initial": 0.2,
    "retry_max": 1,
    "max_crashes": 6,
    "worker_slots": 250,
    "batch_size": 300,
}
_MONGO_PARAMETERS = (
    # A killed worker's open transaction holds its documents until MongoDB ends it.
    "transactionLifetimeLimitSeconds=4",
    # Members that share their cores would else spend them on copying each write by itself.
    "oplogFetcherUsesExhaust=false",
    "oplogBatchDelayMillis=10",
)
_ROOT = Path(__file__).parents[1]


class Stuck(OutboxError):
    """The cluster did not get to where the run needs it."""


def wait_for(condition: Callable[[], T | None], goal: str, timeout: float = 90) -> T:
    """An error from MongoDB counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(PyMongoError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise Stuck(f"waited {timeout:g} s for {goal}")


class Node:
    """A worker and a beat on one machine, which has one clock."""

    def __init__(self, name: str, folder: Path, env: Mapping[str, str]) -> None:
        self._clock = folder / f"{name}.clock"
        self.set_clock(0)
        env = {**env, "CHAOS_CLOCK": str(self._clock)}
        celery = [sys.executable, "-m", "chaos.launch", "-A", "tasks"]
        self.worker, self.beat = (
            Process(
                f"{name}-{argv[0]}",
                [*celery, *argv],
                log_path=folder / f"{name}-{argv[0]}.log",
                env=env,
                cwd=folder,
            )
            for argv in (["worker", f"--hostname={name}@chaos"], ["beat"])
        )

    def set_clock(self, offset: float) -> None:
        draft = self._clock.with_suffix(".draft")
        draft.write_text(str(offset))
        draft.replace(self._clock)


class Cluster:
    """Starts everything but beat, so that nobody leads until `start_beats`."""

    def __init__(
        self, stack: ExitStack, folder: Path, members: int, modules: tuple[str, ...] = ()
    ) -> None:
        self.ledger, self.crash_notes = folder / "ledger.jsonl", folder / "crashes.txt"
        self.crash_notes.write_text("")
        self.unexpected_exits: list[str] = []
        args = [f"--setParameter={parameter}" for parameter in _MONGO_PARAMETERS]
        self.mongo = stack.enter_context(ReplicaSet(folder, size=members, args=args))
        self.redis = stack.enter_context(Redis(folder))
        values: dict[str, Any] = TIMING | {
            "mongo_url": f"{self.mongo.url}/chaos?replicaSet=rs0",
            "broker_url": f"{self.redis.url}/0",
            "secret_key": SECRET_KEY,
            "allow_networks": "127.0.0.0/8",
            "handlers": ",".join(["chaos.handlers", *modules]),
        }
        self.settings = Settings(**values)
        client: MongoClient[Any] = MongoClient(values["mongo_url"], serverSelectionTimeoutMS=3000)
        self.db = stack.enter_context(client).get_default_database()
        env = os.environ | {f"OUTBOX_{name.upper()}": str(value) for name, value in values.items()}
        env |= {"PYTHONPATH": str(_ROOT), "CHAOS_CRASHES": str(self.crash_notes)}
        self.nodes = [Node(f"node{n + 1}", folder, env) for n in range(NODES)]
        self.processes = [process for node in self.nodes for process in (node.worker, node.beat)]
        self._locks = {process: threading.Lock() for process in self.processes}
        for process in self.processes:
            stack.callback(process.kill)
        self._add_endpoints(self._start_receiver(stack, folder, env))
        for node in self.nodes:
            node.worker.spawn()
        for node in self.nodes:
            node.worker.wait_for_log(WORKER_READY)

    def start_beats(self, stack: ExitStack) -> None:
        for node in self.nodes:
            node.beat.spawn()
        ended = threading.Event()
        supervisor = threading.Thread(target=self._supervise, args=[ended], daemon=True)
        supervisor.start()
        stack.callback(supervisor.join)
        stack.callback(ended.set)

    def leader(self) -> Node | None:
        for holder in MongoLeases(self.db).snapshot(self.settings.lease_name("poll")):
            for node in self.nodes:
                if node.worker.running and pid_of(holder.node) == node.worker.pid:
                    return node
        return None

    def is_whole(self) -> bool:
        return all(process.running and _is_ready(process) for process in self.processes)

    @contextmanager
    def taking(self, process: Process) -> Iterator[None]:
        """Keep the supervisor off a process while a fault has it."""
        with self._locks[process]:
            wait_for(lambda: self._revive(process) and _is_ready(process), process.name)
            yield

    def _supervise(self, ended: threading.Event) -> None:
        while not ended.wait(0.1):
            for process, lock in self._locks.items():
                if lock.acquire(blocking=False):
                    try:
                        self._revive(process)
                    finally:
                        lock.release()

    def _revive(self, process: Process) -> bool:
        """Only the crashing handler may end a process. Any other exit fails the run."""
        if process.running:
            return True
        if process.returncode != CRASH_CODE:
            self.unexpected_exits.append(str(process.failure(f"ended with {process.returncode}")))
        process.spawn()
        return False

    def _start_receiver(self, stack: ExitStack, folder: Path, env: Mapping[str, str]) -> int:
        port = free_port()
        argv = [sys.executable, "-m", "chaos.receiver", str(port), str(self.ledger)]
        receiver = Process("receiver", argv, log_path=folder / "receiver.log", env=env)
        stack.enter_context(receiver).wait_until(lambda: is_listening(port), "listen")
        return port

    def _add_endpoints(self, port: int) -> None:
        for name in ("orders", "accounts", "entries"):
            self.db.create_collection(name)
        webhooks = []
        for name, webhook in WEBHOOKS.items():
            keys = [key for key, endpoints in ROUTES.items() if name in endpoints]
            url = f"http://127.0.0.1:{port}/{name}"
            webhooks.append(NewWebhook("default", name, url, keys, webhook.cap))
        add_webhooks(self.db, webhooks)


def pid_of(worker: str) -> int:
    return int(worker.rpartition(":")[2])


def _is_ready(process: Process) -> bool:
    return (WORKER_READY if process.name.endswith("worker") else "ticking every") in process.log
