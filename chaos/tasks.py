"""Tasks, chains and chords on two prefork workers, which are killed again and again.

They share MongoDB and the broker with the cluster, and so all faults of those. Their outbox has
collections of its own, so that its pollers stay out of the cluster's elections.
"""

import itertools
import json
import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from signal import SIGKILL, SIGTERM
from typing import Any, NamedTuple

from celery import Celery, chord
from pymongo.errors import PyMongoError

from chaos.builds import CHECKOUT
from chaos.cluster import Cluster, wait_for
from chaos.evidence import Strike
from chaos.options import TIMING, lifetimes
from outbox import Outbox
from outbox.local.nodes import WORKER_READY
from outbox.local.process import Process

_PREFIX = "tasks_"
_SECONDS_BETWEEN_FLOWS = 0.5
_GIVE_UP_AFTER = 300


class TaskRun(NamedTuple):
    name: str
    given: object
    began: float
    pid: int
    parent: int


class TaskLoad:
    """`begin` starts the load and the kills, and `end` stops both."""

    def __init__(self, stack: ExitStack, cluster: Cluster, folder: Path, seed: int) -> None:
        self._db, self._seed, self._runs = cluster.db, seed, folder / "task-runs.jsonl"
        self._outbox = Outbox(cluster.db, collection_prefix=_PREFIX)
        self._app = stack.enter_context(Celery(backend=cluster.mongo_url, set_as_current=False))
        self._expected: dict[str, object] = {}  # Each step's name has what it must be given.
        self._kills: dict[int, float] = {}  # Each victim's pid has the time.
        self._flows = self._cents = 0
        self._exits: list[str] = []
        self._stopped, self._threads = threading.Event(), ThreadPoolExecutor(2)
        values = TIMING | {"mongo_url": cluster.mongo_url, "broker_url": cluster.broker.url}
        values |= {"collection_prefix": _PREFIX, "environment": "tasks"}
        env = {f"OUTBOX_{name.upper()}": str(value) for name, value in values.items()}
        env |= CHECKOUT.environment(folder) | {"CHAOS_RUNS": str(self._runs)}
        argv = [CHECKOUT.python, "-m", "celery", "-A", "chaos.task_app", "worker", "-c2", "-lINFO"]
        self._workers = [
            Process(name, [*argv, f"-n{name}"], log_path=folder / f"{name}.log", env=env)
            for name in ("app1", "app2")
        ]
        self._runs.touch()
        self._db.wallets.insert_one({"cents": 0})
        for worker in self._workers:
            stack.enter_context(worker)
        stack.callback(self._threads.shutdown)
        stack.callback(self._stopped.set)

    def begin(self) -> None:
        for worker in self._workers:
            worker.wait_for_log(WORKER_READY)
        self._running = [self._threads.submit(work) for work in (self._enqueue, self._strike)]

    def end(self) -> None:
        self._stopped.set()
        for work in self._running:
            work.result()

    def count_open(self) -> int:
        query = {"status": {"$nin": ["DONE", "FAILED"]}}
        return wait_for(lambda: [self._db[f"{_PREFIX}events"].count_documents(query)], "MongoDB")[0]

    def judge(self, strikes: Sequence[Strike]) -> tuple[dict[str, list[str]], dict[str, int]]:
        """Return what breaks each promise, and figures."""
        runs: dict[str, list[TaskRun]] = defaultdict(list)
        for line in self._runs.read_text().splitlines():
            noted = TaskRun(*json.loads(line))
            runs[noted.name].append(noted)
        repeated = [run for own in runs.values() for run in own[:-1]]
        unfinished = self._db[f"{_PREFIX}events"].find({"status": {"$ne": "DONE"}}, {"payload": 0})
        cents = next(self._db.wallets.find())["cents"]
        problems = {
            "tasks lost": [name for name in self._expected if name not in runs],
            "tasks invented, or given a wrong value": [
                str(run)
                for run in itertools.chain(*runs.values())
                if self._expected.get(run.name, "nothing") != run.given
            ],
            "tasks left unfinished": [*map(str, unfinished)],
            "repeats of tasks that no fault explains": [
                str(run) for run in repeated if not self._was_cut_short(run, strikes)
            ],
            "errors in the tasks' balance": [f"{cents}, not {self._cents}"]
            * (cents != self._cents),
            "unasked exits of the tasks' workers": self._exits,
        }
        return problems, {
            "tasks, chains, chords and payments enqueued": self._flows,
            "their steps": len(self._expected),
            "kills of a worker of theirs, or of a process of its pool": len(self._kills),
            "steps that ran again": len(repeated),
        }

    def _was_cut_short(self, run: TaskRun, strikes: Sequence[Strike]) -> bool:
        until = run.began + TIMING["claim_timeout"]
        return any(self._kills.get(pid, until) < until for pid in (run.pid, run.parent)) or any(
            one.hits_every_worker and one.began <= until and run.began <= one.healed
            for one in strikes
        )

    def _enqueue(self) -> None:
        rng = random.Random(f"{self._seed} tasks")
        for number, (flow, expected, cents) in enumerate(self._make_flows(rng)):
            with suppress(PyMongoError), self._db.client.start_session() as session:
                session.start_transaction()  # The end of the session aborts it.
                self._outbox.enqueue(self._step(f"aborted {number}", None), session=session)
            wait_for(lambda: self._outbox.enqueue(flow, event_id=number), "MongoDB", _GIVE_UP_AFTER)  # noqa: B023
            self._expected |= expected
            self._flows, self._cents = self._flows + 1, self._cents + cents
            if self._stopped.wait(_SECONDS_BETWEEN_FLOWS):
                return

    def _make_flows(self, rng: random.Random) -> Iterator[tuple[Any, dict[str, object], int]]:
        step = self._step
        for number in itertools.count():
            a, b, c = (f"{number}{letter}" for letter in "abc")
            cents = rng.randrange(1, 10**6)
            flows: list[tuple[Any, dict[str, object], int]] = [
                (step(a, None), {a: None}, 0),
                (step(a, None) | step(b) | step(c), {a: None, b: a, c: b}, 0),
                (
                    chord([step(a, 1), step(b, 2)], step(c), app=self._app),
                    {a: 1, b: 2, c: [a, b]},
                    0,
                ),
                (self._app.signature("charge", [cents]) | step(a), {a: cents}, cents),
            ]
            yield rng.choice(flows)

    def _step(self, name: str, *given: object) -> Any:
        return self._app.signature("step", given, {"name": name})

    def _strike(self) -> None:
        rng = random.Random(f"{self._seed} kills")
        verbs = itertools.cycle(("kill a child", "kill", "kill a child", "term"))
        for verb, seconds in zip(verbs, lifetimes(rng), strict=False):
            is_over = self._stopped.wait(seconds)
            for worker in self._workers:
                if not worker.running:
                    self._exits.append(str(worker.failure(f"ended with {worker.returncode}")))
                    worker.spawn()
            if is_over:
                return
            if WORKER_READY not in (worker := rng.choice(self._workers)).log:
                continue
            if verb == "kill a child":
                self._kill_a_busy_child()
                continue
            if verb == "kill":
                self._kills[worker.pid] = time.time()
                worker.kill()
            else:
                worker.signal(SIGTERM)
                worker.wait(_GIVE_UP_AFTER)
            worker.spawn()

    def _kill_a_busy_child(self) -> None:
        size, deadline = self._runs.stat().st_size, time.monotonic() + 2
        while self._runs.stat().st_size == size and time.monotonic() < deadline:
            time.sleep(0.01)
        for line in self._runs.read_bytes()[size:].splitlines()[:1]:
            self._kills[pid := TaskRun(*json.loads(line)).pid] = time.time()
            with suppress(ProcessLookupError):
                os.kill(pid, SIGKILL)
