"""Runs a handler that may have crashed its worker in a child process, one at a time.

If it crashes again, it takes nothing with it. A child that survives is used again.
"""

import asyncio
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

from outbox import handlers, logs
from outbox.endpoints.handler import celery_app
from outbox.endpoints.handler.runner import HandlerRunner
from outbox.handlers import Handler
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store

MAX_CHILDREN = 4
# A pause, a delete, an expiry or a stop is not seen by a job that waits, so it waits no longer.
_WAIT_FOR_CHILD = 2.0
_QUARANTINE = 120.0
_IDLE_LIFE = 30.0
_START_ALLOWANCE = 60.0
_CHILD = "import sys; from outbox.endpoints.handler.isolation import serve; serve(int(sys.argv[1]))"


class _Child(NamedTuple):
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def end(self) -> None:
        self.writer.close()
        with suppress(ProcessLookupError):
            self.process.kill()


class IsolatedRunner:
    def __init__(self, settings: Settings, worker: str) -> None:
        self._settings = settings
        self._worker = worker
        self._free_children = asyncio.Semaphore(MAX_CHILDREN)
        self._idle: dict[_Child, asyncio.TimerHandle] = {}
        self._quarantined_until: dict[str, float] = {}

    def is_needed(self, key: str, job: Job) -> bool:
        """A handler that has just crashed a child may have more such events in its backlog."""
        return job.run.crashes > 0 or time.monotonic() < self._quarantined_until.get(key, 0)

    async def call(self, key: str, job: Job) -> Reply | None:
        """Return None if the handler was not called, and its claim is to be handed back."""
        try:
            async with asyncio.timeout(_WAIT_FOR_CHILD):
                await self._free_children.acquire()
        except TimeoutError:
            return None
        try:
            if job.lost or time.monotonic() >= job.safe_until:
                return None
            return await self._call_in_child(key, job)
        finally:
            self._free_children.release()

    async def _call_in_child(self, key: str, job: Job) -> Reply | None:
        child, reusable = await self._child(), False
        seconds = (job.endpoint and job.endpoint.timeout) or self._settings.handler_timeout
        try:
            async with asyncio.timeout(seconds + _START_ALLOWANCE):
                _send(child.writer, (key, job))
                reply: Reply | None = await _receive(child.reader)
            reusable = True
        except (asyncio.IncompleteReadError, ConnectionError):
            self._quarantined_until[key] = time.monotonic() + _QUARANTINE
            code = await child.process.wait()
            return Reply(Outcome.INTERRUPTED, f"the handler's process crashed with code {code}")
        except TimeoutError:
            child.end()
            await child.process.wait()  # Its retry must not start beside it.
            return Reply(Outcome.INTERRUPTED, "the handler's process stopped answering")
        finally:
            if reusable:
                loop = asyncio.get_running_loop()
                self._idle[child] = loop.call_later(_IDLE_LIFE, self._retire, child)
            else:
                child.end()
        return reply

    def close(self) -> None:
        for child in list(self._idle):
            self._retire(child)

    def _retire(self, child: _Child) -> None:
        self._idle.pop(child).cancel()
        child.end()

    async def _child(self) -> _Child:
        while self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
            if child.process.returncode is None:
                return child
            child.end()
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _CHILD, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        child = _Child(process, *await asyncio.open_connection(sock=ours))
        _send(child.writer, (self._settings, self._worker, celery_app.location, handlers.sources()))
        return child


def _send(writer: asyncio.StreamWriter, value: object) -> None:
    data = pickle.dumps(value)
    writer.write(len(data).to_bytes(4) + data)


async def _receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(4))
    return pickle.loads(await reader.readexactly(size))


def serve(descriptor: int) -> None:
    """Run the child process. It ends with its worker, which alone decides when to stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=descriptor)
    size = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
    settings, worker, location, sources = pickle.loads(connection.recv(size, socket.MSG_WAITALL))
    logs.configure(settings.log_level, settings.log_format)
    # The imports come before the event loop, on whose thread Django refuses to run a query.
    if location:
        celery_app.load(location)
    else:
        celery_app.refuse_tasks_without_an_app()
    handlers.load_handlers(settings.handlers, settings.handler_path)
    handlers.load_sources(sources)
    asyncio.run(_serve(connection, settings, worker, celery_app.prepare_process(settings)))


async def _serve(
    connection: socket.socket, settings: Settings, worker: str, declared: dict[str, Handler]
) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    store = Store.connect(settings)
    runner = HandlerRunner(store, settings, worker, declared)

    async def answer(key: str, job: Job) -> None:
        _send(writer, await runner.call(key, job))

    # The child keeps reading while a handler runs, to notice at once that the worker is gone.
    async with asyncio.TaskGroup() as answers:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                answers.create_task(answer(*await _receive(reader)))
        os._exit(0)
