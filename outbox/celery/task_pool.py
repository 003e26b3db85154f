"""Hands started tasks to the app's own Celery worker, and learns how each one ends.

The engine calls `send` on its loop. The message then goes through the task's usual strategy on
Celery's thread, so events, signals, time limits and revoking work as for any task. Only the pool
that the strategy sees is ours: it runs `_trace` in place of Celery's tracer.
"""

import asyncio
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from celery import exceptions, signals
from celery.app.trace import ExceptionInfo
from kombu import serialization

from outbox.celery.installing import settings_for
from outbox.endpoints.handler import celery_app
from outbox.endpoints.task.execution import Execution, celery_message, unwrapped
from outbox.model.delivery import CANCELLED, EXPIRED, Decision, Reason, Run
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.job import Job
from outbox.model.names import Status
from outbox.model.reply import Outcome, Reply
from outbox.model.tasks import TaskMessage
from outbox.publishing.capture import capturing
from outbox.settings import Settings
from outbox.store import Store
from outbox.threads import resolve

# Quick tasks are started this many seconds of work ahead, so that they share their writes.
_AHEAD_SECONDS = 0.1
_MAX_AHEAD = 100  # for each process of the pool
# A task that was started ahead, and finds no process within this time, goes back to MongoDB.
_PROCESS_WAIT_SECONDS = 1.0
_LOST = (exceptions.WorkerLostError, exceptions.Terminated, SystemExit, KeyboardInterrupt)
_DIED = Reply(Outcome.INTERRUPTED, "the pool's process ended as the task was given to it")


@dataclass(eq=False)
class _Task:
    job: Job
    stored: TaskMessage
    ended: "asyncio.Future[Reply | None]"
    came_at: float = field(default_factory=time.monotonic)
    began_at: float | None = None
    embed: Any = None
    pool_job: Any = None  # What the `apply_async` of Celery's pool has returned.


class TaskPool:
    def __init__(self, worker: Any, store: Store, settings: Settings) -> None:
        self._worker, self._store, self._settings = worker, store, settings
        self._waiting: deque[_Task] = deque()
        self._in_celery: dict[str, _Task] = {}  # The key is the task's id.
        self._durations: deque[float] = deque([_AHEAD_SECONDS], maxlen=20)
        self._strategies: dict[str, Any] = {}
        self._consumer: Any = None
        self.wake: Callable[[], None] = lambda: None  # It makes Celery's thread call `feed`.
        signals.task_revoked.connect(self._revoked)

    def window(self) -> int:
        """How many tasks to hold: one for each process, or more while they are quick."""
        size, long_ago = self._size(), time.monotonic() - _AHEAD_SECONDS
        given = list(self._in_celery.values())  # Another thread may change it.
        slow = sum(task.came_at < long_ago - _PROCESS_WAIT_SECONDS for task in given)
        usual = max(statistics.fmean(self._durations.copy()), _AHEAD_SECONDS / _MAX_AHEAD)
        ahead = int(_AHEAD_SECONDS / usual)
        return size + max(0, size - slow) * (ahead - 1 if ahead else 0)

    # These run on the engine's loop.

    async def send(self, job: Job, endpoint: Endpoint, event: Event) -> Reply | None:
        loop = asyncio.get_running_loop()
        task = _Task(job, TaskMessage.decode(event.body), loop.create_future())
        self._waiting.append(task)
        if len(self._in_celery) < self._size():
            self.wake()
        timer = loop.call_later(_PROCESS_WAIT_SECONDS, self._hand_back, task)
        try:
            return await task.ended
        finally:
            timer.cancel()
            if task.began_at:
                job.duration = time.monotonic() - task.began_at

    def _hand_back(self, task: _Task) -> None:
        with suppress(ValueError, IndexError):  # Celery has taken it.
            self._waiting.remove(task)
            resolve(task.ended, None)

    # These run on Celery's thread, or on a thread of its pool.

    def attach(self, consumer: Any) -> None:
        self._consumer, self._strategies = consumer, {}

    def detach(self) -> None:
        """Celery has lost its broker, or stops. It has dropped the tasks that wait for its pool.

        On its event loop, a prefork pool has also forgotten each job that no process has accepted
        yet. A job that it had written to a process runs all the same, so it must hear of its end.
        """
        self._consumer = None
        for id_, task in list(self._in_celery.items()):
            job = task.pool_job
            is_forgotten = self._worker.use_eventloop and hasattr(job, "_write_to")
            if task.began_at or (job and not is_forgotten):
                continue
            if not (job and job._write_to):
                self._end(id_, task, None)
            elif job._write_to._is_alive():
                job._cache[job._job] = job
            else:
                self._end(id_, task, _DIED)

    def feed(self) -> None:
        """A solo pool runs each task within this call, so it takes only those that wait now."""
        for _ in range(len(self._waiting)):
            if self._consumer is None or len(self._in_celery) >= self._size():
                return
            try:
                task = self._waiting.popleft()
            except IndexError:
                return
            self._give_to_celery(task)

    def _give_to_celery(self, task: _Task) -> None:
        app, name, id_ = self._worker.app, task.stored.name, ""
        try:
            message = celery_message(task.job.run, task.stored, app)
            if (id_ := message.headers["id"]) in self._in_celery:  # One with its id has yet to end.
                self._waiting.append(task)
                return
            task.embed, self._in_celery[id_] = message.payload[2], task
            if name not in self._strategies:
                self._strategies[name] = app.tasks[name].start_strategy(app, _Consumer(self))
            callbacks = self._consumer.on_task_message
            self._strategies[name](message, None, _nothing, _nothing, callbacks)
        except Exception as error:  # such as a serializer that the app does not accept
            self._end(id_, task, Reply(Outcome.REJECTED, type(error).__name__, str(error)))

    def apply_async(self, _tracer: Any, args: Any, **options: Any) -> Any:
        """Celery's request calls this as it would call the pool."""
        if (task := self._in_celery.get(id_ := args[1])) is None:
            return None

        def accepted(*arguments: Any) -> None:
            task.began_at = time.monotonic()
            options["accept_callback"](*arguments)

        def returned(result: Any) -> None:
            if not isinstance(result, tuple):  # The tracer raised, or a pool's thread exited.
                failed(result)
                return
            self._end(id_, task, result[1])
            options["callback"](result[0])

        def timed_out(soft: bool, timeout: float) -> None:
            with capturing(self._execution(task).capture_follow_ups("raised")):
                options["timeout_callback"](soft, timeout)

        def failed(failure: Any) -> None:
            execution, error = self._execution(task), unwrapped(failure)
            reply = execution.reply_to(failure)
            if isinstance(error, _LOST):
                reply = replace(reply, outcome=Outcome.INTERRUPTED)
                if task.job.run.crashes + 1 < self._settings.max_crashes:
                    # It will run again, so no result backend or errback may hear of it.
                    failure.exception = exceptions.Reject(str(error), requeue=True)
            try:
                with capturing(execution.capture_follow_ups("raised")):
                    options["error_callback"](failure)
            finally:
                self._end(id_, task, reply)

        ours = {"accept_callback": accepted, "callback": returned, "error_callback": failed}
        ours["timeout_callback"] = timed_out
        arguments = (task.job.run, task.stored, *args[2:])
        task.pool_job = self._worker.pool.apply_async(_trace, args=arguments, **options | ours)
        return task.pool_job

    def _revoked(self, request: Any, expired: bool, **_: Any) -> None:
        if task := self._in_celery.get(request.id):
            reason, error = (Reason.EXPIRED, EXPIRED) if expired else (Reason.CANCELLED, CANCELLED)
            task.job.decision = Decision(Status.FAILED, error, reason=reason)
            self._end(request.id, task, Reply(Outcome.REJECTED, error) if task.began_at else None)

    def _end(self, id_: str, task: _Task, reply: Reply | None) -> None:
        if self._in_celery.get(id_) is task:
            self._in_celery.pop(id_, None)
        if task.began_at:
            self._durations.append(time.monotonic() - task.began_at)
        resolve(task.ended, reply)  # If the engine has stopped, recovery takes over.
        if self._waiting:
            self.wake()

    def _execution(self, task: _Task) -> Execution:
        return Execution(self._store, self._settings, task.job.run, task.stored, task.embed)

    def _size(self) -> int:
        """With --autoscale the pool grows only if it is given more than it can take."""
        return int(
            getattr(self._worker, "max_concurrency", None) or self._worker.pool.num_processes
        )


class _Consumer:
    """Celery's consumer as a task's strategy sees it, with our pool in place of the real one."""

    def __init__(self, pool: TaskPool) -> None:
        self.pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool._worker.consumer, name)


def _nothing(*_: Any) -> None:
    """No broker holds the message, so there is nothing to acknowledge or reject."""


def _trace(run: Run, stored: TaskMessage, request: Any, *content: Any) -> Any:
    """This runs in the pool. `content` is the body, with its type and its encoding."""
    app = celery_app.installed
    try:
        accept = serialization.prepare_accept_content(app.conf.accept_content)
        execution = Execution(*_connection(os.getpid()), run, stored)
        task, body = app.tasks[stored.name], serialization.loads(*content, accept)
        return execution.trace(task, request, body)
    except Exception:  # such as from `on_failure`. A thread pool would tell nobody.
        return ExceptionInfo()


@cache
def _connection(pid: int) -> tuple[Store, Settings]:
    """Each process of the pool has its own. It connects only if a task has something to store."""
    settings, _ = settings_for(celery_app.installed)
    return Store.connect(settings), settings
