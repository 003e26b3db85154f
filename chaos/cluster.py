"""The deployment under test, on loopback: MongoDB, a broker, three nodes and the receiver."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pymongo import MongoClient
from pymongo.errors import PyMongoError

from chaos.builds import CHECKOUT, Build
from chaos.options import TIMING, Options
from chaos.relay import Relay
from chaos.servers import Broker, Mongo
from chaos.shards import ShardedMongo
from chaos.stored import SECRET_KEY, WRONG_KEY, NewWebhook, add_webhooks
from chaos.workload import CRASH_CODE, ROUTES, WEBHOOKS, tenant_names, webhooks_by_tenant
from outbox.errors import OutboxError
from outbox.leader import Holder, MongoLeases
from outbox.local.nodes import WORKER_READY
from outbox.local.ports import LOOPBACK, free_port, is_listening
from outbox.local.process import Process

T = TypeVar("T")

NODES = 3


class Stuck(OutboxError):
    """The cluster did not get to where the run needs it."""


def wait_for(condition: Callable[[], T | None], goal: str, timeout: float = 90) -> T:
    """Return the condition's first true value. An error from MongoDB counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(PyMongoError):
            if value := condition():
                return value
        time.sleep(0.1)
    raise Stuck(f"waited {timeout:g} s for {goal}")


class Node:
    """A worker and a beat on one machine, which has one clock and a link to each server."""

    def __init__(self, name: str, folder: Path, env: Mapping[str, str]) -> None:
        self.name = name
        self.links: dict[str, Relay] = {}
        self._folder = folder
        self._clock = folder / f"{name}.clock"
        self._env = {**env, "CHAOS_CLOCK": str(self._clock)}
        self._detours: dict[int, int] = {}
        self.worker, self.beat = (
            Process(f"{name}-{role}", [], log_path=folder / f"{name}-{role}.log", cwd=folder)
            for role in ("worker", "beat")
        )
        self.set_clock(0)

    def link_to(self, server: str, announced: Mapping[int, int]) -> Relay:
        """Reach a server through a relay. `announced` maps its ports to those that drivers dial."""
        self.links[server] = relay = Relay(f"{self.name}-{server}-link", self._folder, announced)
        self._detours |= {dialled: relay.ports[port] for port, dialled in announced.items()}
        return relay

    def configure(self, build: Build, pollers: int) -> None:
        """Decide what the processes run from their next start on."""
        self.build = build
        env = build.environment(self._folder) | self._env
        env |= {"CHAOS_DETOURS": json.dumps(self._detours)}
        if pollers > 1:
            env["OUTBOX_POLLERS"] = str(pollers)
        celery = [build.python, "-m", "chaos.launch", "-A", "tasks"]
        self.worker.argv = [*celery, "worker", f"--hostname={self.name}@chaos"]
        self.beat.argv = [*celery, "beat"]
        self.worker.env = self.beat.env = env

    def set_clock(self, offset: float) -> None:
        draft = self._clock.with_suffix(".draft")
        draft.write_text(str(offset))
        draft.replace(self._clock)


class Cluster:
    """Starts everything but beat, so that nobody leads until `start_beats`."""

    def __init__(self, stack: ExitStack, folder: Path, options: Options) -> None:
        self.ledger, self.crash_notes = folder / "ledger.jsonl", folder / "crashes.txt"
        self.crash_notes.write_text("")
        self.unexpected_exits: list[str] = []
        # Relays cost CPU, so a run has only those that its faults need.
        splittable = "isolate-primary" in options.kinds
        self.shards: ShardedMongo | None = None
        if "kill-shard" in options.kinds:
            self.shards = ShardedMongo(stack, folder, options.members)
            url, announced = f"{self.shards.url}/chaos", self.shards.announced
        else:
            self.mongo = stack.enter_context(
                Mongo(stack, folder, options.members, splittable=splittable)
            )
            url, announced = f"{self.mongo.url}/chaos?replicaSet=rs0", self.mongo.announced
        self.broker = Broker(stack, folder, options.broker)
        self.mongo_url = url
        client: MongoClient[Any] = MongoClient(url, serverSelectionTimeoutMS=3000)
        self.db = stack.enter_context(client).get_default_database()
        values = TIMING | {
            "mongo_url": url,
            "broker_url": self.broker.url,
            "secret_key": SECRET_KEY,
            "allow_networks": "127.0.0.0/8",
            "handlers": ",".join(["chaos.handlers", *options.modules]),
        }
        env = {f"OUTBOX_{name.upper()}": str(value) for name, value in values.items()}
        env["CHAOS_CRASHES"] = str(self.crash_notes)
        self.nodes = [Node(f"node{n + 1}", folder, env) for n in range(NODES)]
        # This one runs only during its fault.
        self.stranger = Node("stranger", folder, env | {"OUTBOX_SECRET_KEY": WRONG_KEY})
        servers = {"mongo": announced, "broker": {self.broker.port: self.broker.port}}
        for node in (*self.nodes, self.stranger):
            for server, ports in servers.items():
                if any(kind.endswith(f"-from-{server}") for kind in options.kinds):
                    stack.enter_context(node.link_to(server, ports))
            node.configure(options.upgrade_from or options.build, options.first_pollers)
            stack.callback(node.worker.kill)
            stack.callback(node.beat.kill)
        self.processes = [process for node in self.nodes for process in (node.worker, node.beat)]
        self._locks = {process: threading.Lock() for process in self.processes}
        for node in self.nodes:
            node.worker.spawn()
        self.receiver_port = port = self._start_receiver(stack, folder)
        for node in self.nodes:
            node.worker.wait_for_log(WORKER_READY)
        self._add_endpoints(port, options.tenants)
        if self.shards:
            self.shards.shard(stack, self.db, tenant_names(options.tenants))

    def start_beats(self, stack: ExitStack) -> None:
        for node in self.nodes:
            node.beat.spawn()
        ended = threading.Event()
        supervisor = threading.Thread(target=self._supervise, args=[ended], daemon=True)
        supervisor.start()
        stack.callback(supervisor.join)
        stack.callback(ended.set)

    def leases(self) -> list[Holder]:
        """Return the holder of each partition that has one."""
        return [h for h in MongoLeases(self.db).snapshot("default:outbox:poll") if not h.released]

    def leaders(self) -> list[Node]:
        pids = {pid_of(holder.node) for holder in self.leases()}
        return [node for node in self.nodes if node.worker.running and node.worker.pid in pids]

    def is_whole(self) -> bool:
        return all(process.running and _is_ready(process) for process in self.processes)

    @contextmanager
    def taking(self, process: Process) -> Iterator[None]:
        """Keep the supervisor off a process while a fault has it."""
        with self._locks[process]:
            self.wait_until_up(process)
            yield

    def wait_until_up(self, process: Process) -> None:
        """Wait for a process that the caller has taken."""
        wait_for(lambda: self._revive(process) and _is_ready(process), process.name)

    def expect_a_clean_exit(self, process: Process) -> None:
        """Wait for a process that was sent SIGTERM."""
        if (code := process.wait()) not in (0, CRASH_CODE):
            self.unexpected_exits.append(str(process.failure(f"met SIGTERM with {code}")))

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

    def _start_receiver(self, stack: ExitStack, folder: Path) -> int:
        port, env = free_port(), CHECKOUT.environment(folder)
        argv = [CHECKOUT.python, "-m", "chaos.receiver", str(port), str(self.ledger)]
        receiver = Process("receiver", argv, log_path=folder / "receiver.log", env=env)
        stack.enter_context(receiver).wait_until(lambda: is_listening(port), "listen")
        return port

    def _add_endpoints(self, port: int, tenants: int) -> None:
        for name in ("orders", "accounts", "entries"):
            self.db.create_collection(name)
        webhooks = []
        for tenant, name in webhooks_by_tenant(tenants):
            keys = [key for key, endpoints in ROUTES.items() if name in endpoints]
            url = f"http://{LOOPBACK}:{port}/{tenant}/{name}"
            webhooks.append(NewWebhook(tenant, name, url, keys, WEBHOOKS[name].cap))
        add_webhooks(self.db, webhooks)


def pid_of(worker: str) -> int:
    return int(worker.rpartition(":")[2])


def _is_ready(process: Process) -> bool:
    return (WORKER_READY if process.name.endswith("worker") else "ticking every") in process.log
