"""Runs templates in a few child processes, in such a way that no template can hold up another.

Endpoints take turns, each with one child at a time, and a tenant's endpoints use at most two.
Those whose templates were slow lately share a single child, at which their tenants take turns.
"""

import asyncio
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from outbox.children import Child, ChildEnded, Children
from outbox.endpoints.headers import is_credential
from outbox.errors import InvalidInput
from outbox.model.event import Event
from outbox.threads import LoopThread

T = TypeVar("T")

MAX_CHILDREN = 4
MAX_CPU_SECONDS = 1.0

# Only the child imports this module, so that a worker never loads Liquid.
_MODULE = "outbox.endpoints.transforms.template"
_ROOT = str(Path(__file__).parents[3])
_CHILDREN_PER_TENANT = 2
_BATCH_EVENTS = 64
_BATCH_BYTES = 1024 * 1024
_SLOW_TURN_SECONDS = 0.2
_SLOW_FOR_SECONDS = 60.0
# If one of these signals ends the child, the template is to blame.
_FAULT_BY_SIGNAL: dict[int, str] = {
    signal.SIGPROF: (
        f"it took over {MAX_CPU_SECONDS:g}s of processor time, plus 5s for each MiB of payload"
    ),
    signal.SIGSEGV: "it crashed the process that rendered it",
}
_starting = threading.Lock()


class TransformFailed(InvalidInput):
    """The template cannot render this event."""


class _Job(NamedTuple):
    arguments: tuple[str, bytes, dict[str, Any]]
    done: asyncio.Future[Any]

    def finish(self, result: object) -> None:
        if not self.done.done():
            self.done.set_result(result)


class OutputBudget(Protocol):
    """Says whether there is memory for more of an endpoint's output."""

    def may_render(self, endpoint_id: str) -> bool: ...

    async def wait_to_render(self, endpoint_id: str) -> None: ...


class Renderers:
    """Make and use it on one event loop. Children start when they are first needed."""

    def __init__(self, budget: OutputBudget | None = None) -> None:
        self._budget = budget
        self._waiting: dict[tuple[str, str], deque[_Job]] = {}  # by tenant and endpoint id
        self._slow_until: dict[tuple[str, str], float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._children = Children(_start_child)
        self._free = asyncio.Semaphore(MAX_CHILDREN)
        self._slow_child = asyncio.Lock()
        # Each tenant has one share for its slow endpoints, and one for its others.
        self._shares = WeakValueDictionary[tuple[str, bool], asyncio.Semaphore]()

    async def apply(self, tenant: str, source: str, event: Event, endpoint_id: str = "") -> Event:
        """The event with its new body. `tenant` is the one that wrote the template."""
        if (key := (tenant, endpoint_id)) not in self._waiting:
            self._waiting[key] = deque()
            self._tasks.add(task := asyncio.create_task(self._serve(*key)))
            task.add_done_callback(self._tasks.discard)
        job = _Job((source, event.body, _fields(event)), asyncio.get_running_loop().create_future())
        self._waiting[key].append(job)
        result = await job.done
        if isinstance(result, Exception):
            raise result
        if isinstance(result, str):
            raise TransformFailed(result)
        return replace(event, body=result[0], content_type=result[1])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._children.close()

    async def _serve(self, tenant: str, endpoint_id: str) -> None:
        key, budget = (tenant, endpoint_id), self._budget
        jobs = self._waiting[key]
        try:
            while jobs:
                if budget:
                    await budget.wait_to_render(endpoint_id)
                if not (is_slow := self._slow_until.get(key, 0) > time.monotonic()):
                    self._slow_until.pop(key, None)
                share = asyncio.Semaphore(1 if is_slow else _CHILDREN_PER_TENANT)
                share = self._shares.setdefault((tenant, is_slow), share)
                async with share, self._slow_child if is_slow else nullcontext(), self._free:
                    if budget and not budget.may_render(endpoint_id):
                        continue
                    if await self._take_turn(jobs) > _SLOW_TURN_SECONDS:
                        self._slow_until[key] = time.monotonic() + _SLOW_FOR_SECONDS
                    await asyncio.sleep(0)  # The callers count their output before the next turn.
        except Exception as error:  # such as no process to be had, which is no template's fault
            for job in jobs:
                job.finish(error)
        finally:
            del self._waiting[key]

    async def _take_turn(self, jobs: deque[_Job]) -> float:
        """Finish and remove some of the first jobs. Returns the processor time that they took."""
        batch, size = [], 0
        for job in jobs:
            batch.append(job.arguments)
            size += len(job.arguments[1])
            if len(batch) == _BATCH_EVENTS or size > _BATCH_BYTES:
                break
        try:
            with self._children.borrow() as child:
                await child.send(batch)
                while True:
                    result, spent, is_last = await child.receive()
                    jobs.popleft().finish(result)
                    if is_last:
                        return float(spent)
        except ChildEnded as end:
            if -end.code not in _FAULT_BY_SIGNAL:
                raise
            jobs.popleft().finish(_FAULT_BY_SIGNAL[-end.code])
            return MAX_CPU_SECONDS


def with_renderers(work: Callable[[Renderers], Coroutine[Any, Any, T]]) -> T:
    """Run `work` on the renderers that this process shares, from a thread that may block."""
    with _starting:
        thread, renderers = _shared(os.getpid())
    return thread.submit(work(renderers)).result()


@cache
def _shared(pid: int) -> tuple[LoopThread, Renderers]:
    """A fork has another `pid`, and lacks its parent's thread."""
    return LoopThread("outbox-render"), Renderers()


def _start_child() -> Child:
    """It gets neither the settings' secrets, nor the application's folders to import from."""
    path = [_ROOT, *(one for one in sys.path if os.path.isdir(os.path.join(one, "liquid")))]
    env = {name: text for name, text in os.environ.items() if name.startswith("LD_")}
    env["PYTHONPATH"] = os.pathsep.join(path)
    return Child(_MODULE, env, MAX_CPU_SECONDS, own_session=True)


def _fields(event: Event) -> dict[str, Any]:
    """The attempt's number is left out, so that every attempt has the same body."""
    return {
        "event_id": event.event_id,
        "webhook_id": event.webhook_id,
        "tenant": event.tenant,
        "exchange": event.exchange,
        "routing_key": event.routing_key,
        "ordering_key": event.ordering_key,
        "content_type": event.content_type,
        "created_at": event.created_at and event.created_at.isoformat().replace("+00:00", "Z"),
        "headers": {name: text for name, text in event.headers.items() if not is_credential(name)},
    }
