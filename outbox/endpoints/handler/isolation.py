"""Runs a handler that may have crashed its worker in a child process, one at a time.

If it crashes again, it takes nothing with it. Run as a module, this file is that child.
"""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable
from contextlib import suppress
from multiprocessing.connection import Connection

from outbox import handlers, logs
from outbox.children import Child, ChildEnded, Children
from outbox.endpoints.handler import celery_app
from outbox.endpoints.handler.runner import HandlerRunner
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.threads import LoopThread

MAX_CHILDREN = 4
# A pause, a delete, an expiry or a stop is not seen by a job that waits, so it waits no longer.
_CHILD_WAIT_SECONDS = 2.0
_QUARANTINE_SECONDS = 120.0
_CHILD_START_SECONDS = 60.0


class IsolatedRunner:
    def __init__(self, settings: Settings, worker: str) -> None:
        self._settings = settings
        self._worker = worker
        self._free_children = asyncio.Semaphore(MAX_CHILDREN)
        self._children = Children(self._start_child)
        self._quarantined_until: dict[str, float] = {}

    def is_needed(self, key: str, job: Job) -> bool:
        """A handler that has just crashed a child may have more such events in its backlog."""
        return job.run.crashes > 0 or time.monotonic() < self._quarantined_until.get(key, 0)

    async def call(self, key: str, job: Job) -> Reply | None:
        """Return None if the handler was not called, and its claim is to be handed back."""
        try:
            await asyncio.wait_for(self._free_children.acquire(), _CHILD_WAIT_SECONDS)
        except TimeoutError:
            return None
        seconds = (job.endpoint and job.endpoint.timeout) or self._settings.handler_timeout
        try:
            if job.lost or time.monotonic() >= job.safe_until:
                return None
            with self._children.borrow() as child:
                await child.send((key, job))
                answer: Awaitable[Reply | None] = child.receive()
                return await asyncio.wait_for(answer, seconds + _CHILD_START_SECONDS)
        except ChildEnded as end:
            self._quarantined_until[key] = time.monotonic() + _QUARANTINE_SECONDS
            return Reply(Outcome.INTERRUPTED, f"the handler's process crashed with code {end.code}")
        except TimeoutError:
            return Reply(Outcome.INTERRUPTED, "the handler's process stopped answering")
        finally:
            self._free_children.release()

    def close(self) -> None:
        self._children.close()

    def _start_child(self) -> Child:
        setup = (self._settings, self._worker, celery_app.location, handlers.declaring_modules())
        return Child(__name__, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, setup)


def _serve(link: Connection) -> None:
    """The child ends with its worker, which alone decides when to stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    settings, worker, location, modules = link.recv()
    logs.configure(settings.log_level, settings.log_format)
    if location:
        celery_app.load(location)
    else:
        celery_app.refuse_tasks_without_an_app()
    declared = celery_app.prepare_process(settings, modules)
    runner = HandlerRunner(Store.connect(settings), settings, worker, declared)
    thread = LoopThread("outbox-isolated")
    # This thread keeps reading while a handler runs, to notice at once that the worker is gone.
    with suppress(EOFError, OSError):
        while True:
            thread.submit(runner.call(*link.recv())).add_done_callback(
                lambda call: os._exit(1) if call.exception() else link.send(call.result())
            )
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
