"""Runs templates in a few child processes, in such a way that no tenant can hold up another.

Tenants take turns, and each has at most one child at a time. Those whose templates were slow
lately share a single child between them.
"""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from outbox.endpoints.headers import is_credential
from outbox.errors import InvalidInput
from outbox.model.event import Event

MAX_CHILDREN = 4
MAX_CPU_SECONDS = 1.0

# A worker does not import this module, which would load Liquid.
_MODULE = "outbox.endpoints.transforms.template"
_ROOT = str(Path(__file__).parents[3])
_BATCH_EVENTS = 64
_BATCH_BYTES = 1024 * 1024
_SLOW_TURN_SECONDS = 0.2
_SLOW_FOR_SECONDS = 60.0
# By the signal that ended the child.
_TEMPLATES_FAULTS: dict[int, str] = {
    signal.SIGPROF: (
        f"it took over {MAX_CPU_SECONDS:g}s of processor time, plus 5s for each MiB of payload"
    ),
    signal.SIGSEGV: "it crashed the process that rendered it",
}


class TransformFailed(InvalidInput):
    """The template cannot render this event."""


class _Job(NamedTuple):
    arguments: tuple[str, bytes, dict[str, Any]]
    done: asyncio.Future[Any]

    def finish(self, result: object) -> None:
        if not self.done.done():
            self.done.set_result(result)


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, str(MAX_CPU_SECONDS)],
                stdin=theirs.fileno(),
                # The settings, and so the secrets, stay behind.
                env={name: text for name, text in os.environ.items() if name.startswith("LD_")}
                | {"PYTHONPATH": os.pathsep.join([_ROOT, *filter(_may_hold_liquid, sys.path)])},
                start_new_session=True,  # Ctrl-C is for the worker, which then ends its children
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def take_turn(self, jobs: deque[_Job]) -> float:
        """Finish and remove some of the first jobs. Returns the processor time that they took."""
        self._streams = self._streams or await asyncio.open_unix_connection(sock=self._socket)
        reader, writer = self._streams
        batch, size = [], 0
        for job in jobs:
            batch.append(job.arguments)
            size += len(job.arguments[1])
            if len(batch) == _BATCH_EVENTS or size > _BATCH_BYTES:
                break
        writer.write(pickle.dumps(batch))
        while True:
            try:
                length = int.from_bytes(await reader.readexactly(4))
                result, spent, is_last = pickle.loads(await reader.readexactly(length))
            except (EOFError, ConnectionError):
                if (fault := _TEMPLATES_FAULTS.get(-self.close())) is None:
                    raise ChildProcessError("the process that renders templates ended") from None
                result, spent, is_last = fault, MAX_CPU_SECONDS, True
            jobs.popleft().finish(result)
            if is_last:
                return float(spent)

    def close(self) -> int:
        (self._streams[1] if self._streams else self._socket).close()
        self._process.kill()
        return self._process.wait()


class Renderers:
    """Make and use it on one event loop. Children start when they are first needed."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[_Job]] = {}  # by tenant
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle: list[_Child] = []
        self._children = asyncio.Semaphore(MAX_CHILDREN)
        self._slow_child = asyncio.Lock()
        self._slow_until: dict[str, float] = {}

    async def apply(self, owner: str, source: str, event: Event) -> Event:
        """The event with its new body. `owner` is the tenant that wrote the template."""
        if owner not in self._waiting:
            self._waiting[owner] = deque()
            self._tasks.add(task := asyncio.create_task(self._serve(owner)))
            task.add_done_callback(self._tasks.discard)
        job = _Job((source, event.body, _fields(event)), asyncio.get_running_loop().create_future())
        self._waiting[owner].append(job)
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
        while self._idle:
            self._idle.pop().close()

    async def _serve(self, owner: str) -> None:
        jobs = self._waiting[owner]
        try:
            while jobs:
                if self._slow_until.get(owner, 0) > time.monotonic():
                    async with self._slow_child:
                        spent = await self._take_turn(jobs)
                else:
                    self._slow_until.pop(owner, None)
                    spent = await self._take_turn(jobs)
                if spent > _SLOW_TURN_SECONDS:
                    self._slow_until[owner] = time.monotonic() + _SLOW_FOR_SECONDS
        except Exception as error:  # such as no process to be had, which is no template's fault
            for job in jobs:
                job.finish(error)
        finally:
            del self._waiting[owner]

    async def _take_turn(self, jobs: deque[_Job]) -> float:
        async with self._children:
            child = self._idle.pop() if self._idle else _Child()
            try:
                spent = await child.take_turn(jobs)
            except BaseException:
                child.close()
                raise
            if child.is_alive:
                self._idle.append(child)
            return spent


def _may_hold_liquid(folder: str) -> bool:
    """The application's own folders stay off the child's path: their names may shadow others."""
    return os.path.isdir(os.path.join(folder, "liquid"))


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
