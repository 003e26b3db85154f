"""One run of a tracked task, in the process that calls its function.

Celery's own tracer runs the task. What Celery sends for it meanwhile is stored at once, and so
before the task's outcome: a retry, a chain's next step, callbacks, errbacks, a chord's body. Their
ids derive from the task, so a run that is repeated stores nothing twice.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, lru_cache, partial, wraps
from typing import Any

from celery import exceptions
from celery.app import trace
from celery.backends.redis import RedisBackend
from celery.worker.request import Request
from kombu import Message, serialization
from kombu.exceptions import EncodeError
from kombu.utils import json

from outbox.endpoints.handler import celery_app
from outbox.endpoints.task.outages import until_answered, wait_out_outages
from outbox.endpoints.task.spec import options_of
from outbox.endpoints.transactions import Tries
from outbox.errors import ConfigurationError, InvalidEvent
from outbox.model.delivery import Run
from outbox.model.payload import to_body
from outbox.model.reply import MAX_TRACEBACK, Outcome, Reply
from outbox.model.tasks import TaskMessage
from outbox.publishing import capture, steps
from outbox.publishing.documents import draft
from outbox.publishing.writer import Writer
from outbox.settings import Settings
from outbox.store import Store

# All that these tasks of Celery's own send belongs to their canvas.
_CANVAS_TASKS = ("celery.chord_unlock", "celery.chord", "celery.group", "celery.chunks")
_ETA = "outbox_eta"
_preparing = threading.Lock()
running: ContextVar["Execution | None"] = ContextVar("outbox_execution", default=None)


def celery_message(run: Run, stored: TaskMessage, app: Any) -> Any:
    """Return the message as a worker would have taken it from the broker."""
    envelope = json.loads(stored.envelope)
    headers = envelope["headers"]
    # It has waited in MongoDB, so Celery must not wait again by a clock that may be behind.
    headers[_ETA], headers["eta"] = headers["eta"], None
    headers["retries"] += run.failures
    envelope["delivery_info"]["redelivered"] = bool(run.crashes or run.own_faults)
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    return Message(stored.body, **envelope, accept=accept)


@dataclass
class Execution:
    store: Store
    settings: Settings
    run: Run
    stored: TaskMessage
    embed: Any = None  # This part of the message's body holds the chain, the chord and callbacks.
    session: Any = None  # `transaction` has opened it, and it commits when the function returns.
    tries: Tries = field(default_factory=Tries)
    entered: bool = False
    retry_at: datetime | None = None
    _generation: int = field(default=0, init=False)

    def trace(self, task: Any, request: dict[str, Any], body: Any) -> tuple[Any, Reply]:
        """Run the task. Returns what Celery's pool would, and the reply for the attempt."""
        args, kwargs, self.embed = body
        request.update(self.embed or {}, args=args, kwargs=kwargs, is_eager=False)
        request["eta"] = request.pop(_ETA)
        with _preparing:
            tracer = _tracer(task, request["hostname"])
        wait_out_outages(backend := task.backend)
        if self.run.attempt > 1 and request.get("chord") and isinstance(backend, RedisBackend):
            until_answered(partial(_drop_earlier_chord_result, backend, request), backend)
        token = running.set(self)
        try:
            with capture.capturing(self.capture_follow_ups("raised")):
                result, info, shown, runtime = tracer(request["id"], args, kwargs, request)
        finally:
            running.reset(token)
        if info:
            return (1, result, runtime), self.reply_to(result)
        return (0, shown, runtime), self._unless_retrying()

    def _unless_retrying(self) -> Reply:
        """`retry(throw=False)` lets the function go on, and its retry must still run."""
        if self.retry_at is None:
            return Reply(Outcome.SUCCEEDED)
        wait = _seconds_until(self.retry_at)
        return Reply(Outcome.DECLINED, "Retry", "the task asked for it", retry_after=wait)

    def reply_to(self, failure: Any) -> Reply:
        """`failure` is Celery's `ExceptionInfo`."""
        error = unwrapped(failure)
        if isinstance(error, exceptions.Ignore):
            return self._unless_retrying()
        reply = Reply(Outcome.REJECTED, excerpt=_as_valid_utf8(failure.traceback[-MAX_TRACEBACK:]))
        if isinstance(error, exceptions.Reject) and error.requeue:
            reply = replace(reply, outcome=Outcome.UNAVAILABLE)
        elif self.retry_at:
            wait = _seconds_until(self.retry_at)
            reply = replace(reply, outcome=Outcome.DECLINED, retry_after=wait)
        elif isinstance(error, exceptions.Retry) and error.sig is not None:
            return Reply(Outcome.SUCCEEDED)  # Its retry went to another queue, as a new task.
        if isinstance(error, exceptions.Retry) and error.exc:
            error = error.exc
        return replace(reply, summary=type(error).__name__, detail=str(error) or "no message")

    def capture_follow_ups(self, cause: str) -> capture.Capture:
        """Capture the canvas's own tasks. One that a hook or a signal sends is the user's."""

        def wants(name: str) -> bool:
            return name.startswith("celery.") or name in capture.names_in(self.embed)

        return capture.Capture(f"{self.run.delivery_id}/{cause}", self._store_step, wants)

    def call(self, task: Any, function: Callable[[], Any]) -> Any:
        """Call the task's function, unless an earlier run has done its work or may have."""
        from outbox.endpoints.task.transaction import run_once

        self.entered = True
        sending = capture.Capture(f"{self.run.delivery_id}/called", self._store_step)
        with capture.capturing(sending if task.name in _CANVAS_TASKS else None):
            result = run_once(self, task, function)
        capture.current.set(self.capture_follow_ups("returned"))
        return result

    def begin(self, task: Any) -> None:
        if options_of(task).rerun:
            return
        if self.stored.begun and self.run.crashes:
            raise exceptions.WorkerLostError("its worker died, and the task has rerun=False")
        self._rewrite(self.stored._replace(begun=self.run.id))

    def capture_successor(self, method: str) -> capture.Capture:
        """Capture what `retry` or `replace` sends, which takes over the task's id."""
        if method == "replace" and self.session:  # It raises, so the writes would be rolled back.
            raise ConfigurationError(
                "replace() cannot follow transaction(): enqueue the next task within it instead"
            )
        self._generation = 1
        keep = self._store_retry if method == "retry" else self._store_step
        return capture.Capture(f"{self.run.delivery_id}/{method}", keep)

    def _store_retry(self, message: TaskMessage, headers: dict[str, Any]) -> None:
        if message.queue != self.stored.queue:
            self._store_step(message, headers)
            return
        # The delivery counts the retries, so an operator's retry starts them afresh.
        envelope = json.loads(message.envelope)
        envelope["headers"]["retries"] -= self.run.failures + 1
        changed = {"envelope": json.dumps(envelope), "body": message.body, "begun": ""}
        retry = self.stored._replace(**changed)
        to_body(retry.encode(), self.settings.max_payload)
        self._rewrite(retry)
        eta = capture.to_event(message, headers, "").not_before
        self.retry_at = eta if isinstance(eta, datetime) else datetime.now(UTC)

    def _rewrite(self, new: TaskMessage) -> None:
        change = partial(self.store.tasks.replace_if_unchanged, self.run, self.stored, new)
        if not until_answered(change):
            raise exceptions.Reject("another run has changed the task", requeue=True)
        self.stored = new

    def _store_step(self, message: TaskMessage, headers: dict[str, Any]) -> None:
        flow, generation = self.stored.flow, self.stored.generation + self._generation
        event_id = f"{flow}:{headers['id']}" + (f":{generation}" if generation else "")
        message = message._replace(flow=flow, generation=generation)
        try:
            event = capture.to_event(message, headers, event_id)
            drafts = [draft(event, self.run.tenant, self.settings.max_payload)]
        except InvalidEvent as error:  # For this type Celery fails the task in the usual way.
            raise EncodeError(f"the task {message.name} cannot be stored: {error}") from None
        until_answered(lambda: steps.run(_writer(self.store).write(drafts, None)))


def run_here(store: Store, settings: Settings, run: Run, payload: bytes) -> Reply:
    """Run a tracked task in this very process, for `outbox.testing`."""
    app, stored = celery_app.installed, TaskMessage.decode(payload)
    if stored.name not in app.tasks:
        return Reply(Outcome.UNAVAILABLE, f"the app has no task {stored.name}: import its module")
    task, message = app.tasks[stored.name], celery_message(run, stored, app)
    request = Request(message, app=app, task=task, hostname="drain")
    execution = Execution(store, settings, run, stored)
    return execution.trace(task, request.request_dict, message.payload)[1]


def unwrapped(failure: Any) -> Any:
    error = failure.exception
    return error.exc if type(error).__name__ == "ExceptionWithTraceback" else error


def _drop_earlier_chord_result(backend: Any, request: dict[str, Any]) -> None:
    """Redis counts a chord's results, so a member's earlier run must not leave another there."""
    key, index = backend.get_key_for_group(request["group"], ".j"), request["group_index"]
    if index is not None and backend.client.type(key) == b"zset":
        for entry in backend.client.zrangebyscore(key, index, index):
            if backend.decode(entry)[1] == request["id"]:
                backend.client.zrem(key, entry)


def _seconds_until(moment: datetime) -> float:
    return max(0, (moment - datetime.now(UTC)).total_seconds())


def _as_valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=1)
def _writer(store: Store) -> Writer:
    return Writer(store.collections.db, store.collections.prefix)


@cache
def _tracer(task: Any, hostname: str) -> Any:
    """Wrap three of the task's methods. For a call that is not tracked they behave as before."""
    function = task.run

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (execution := running.get()) is None or execution.entered:
            return function(*args, **kwargs)
        return execution.call(task, partial(function, *args, **kwargs))

    def capturing(name: str) -> Any:
        method = getattr(task, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if (execution := running.get()) is None or task.request.is_eager:
                return method(*args, **kwargs)
            with capture.capturing(execution.capture_successor(name)):
                return method(*args, **kwargs)

        return call

    task.run, task.retry, task.replace = run, capturing("retry"), capturing("replace")
    return trace.build_tracer(task.name, task, task.app.loader, hostname, app=task.app)
