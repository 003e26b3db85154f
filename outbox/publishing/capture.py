"""Catching the messages that Celery would send, so that they can be stored instead.

Celery's own `apply_async` runs, and with it base classes, signals, routes and argument checks. It
has no hook for the last step, so this module wraps `Celery.send_task` and Celery's source of ids.
Outside `capturing`, both behave as before.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import wraps
from typing import Any

from celery import Celery, canvas
from celery.app import base
from kombu import compression, serialization
from kombu.utils import json

from outbox import ambient
from outbox.model.names import TASK_ID_MARK
from outbox.model.payload import as_utc
from outbox.model.tasks import TASKS_EXCHANGE, TaskMessage
from outbox.model.topic import topic_matches
from outbox.publishing.documents import Key, NewEvent

_TASK_IDS = uuid.UUID("b1f4b0c6-52f3-4d0e-8f55-7c1f0a9d3e42")
# These arguments of `Producer.publish` say how to send. All others describe the message.
_SENDING = ("retry", "retry_policy", "timeout", "confirm_timeout", "expiration")
_PROPERTIES = (str, int, float)


@dataclass(slots=True)
class Capture:
    """`keep` gets each message with its headers. `wants` picks the messages by task name."""

    seed: str  # The ids that Celery makes up derive from it, so a repeat makes the same ones.
    keep: Callable[[TaskMessage, dict[str, Any]], None]
    wants: Callable[[str], bool] = lambda name: True
    ids: list[str] = field(default_factory=list)

    def next_id(self) -> str:
        id_ = str(uuid.uuid5(_TASK_IDS, f"{len(self.ids)}/{self.seed}"))
        self.ids.append(id_[:8] + TASK_ID_MARK + id_[19:])
        return self.ids[-1]


current: ContextVar[Capture | None] = ContextVar("outbox_capture", default=None)


@contextmanager
def capturing(capture: Capture | None) -> Iterator[None]:
    token = current.set(capture)
    try:
        with ambient.joining(None):  # Nothing is sent, so no transaction has cause to refuse it.
            yield
    finally:
        current.reset(token)


def to_event(
    message: TaskMessage, headers: dict[str, Any], event_id: str, ordering_key: Key | None = None
) -> NewEvent:
    eta = headers.get("eta")
    return NewEvent(
        message.name,
        message.encode(),
        event_id=event_id,
        # That task waits for the chord's members, so they must not wait behind it.
        ordering_key=None if message.name == "celery.chord_unlock" else ordering_key,
        exchange=TASKS_EXCHANGE,
        not_before=as_utc(datetime.fromisoformat(eta)) if eta else None,
    )


def names_in(part: Any) -> set[str]:
    """Return the names of all tasks in a canvas, with its callbacks and errbacks."""
    if isinstance(part, dict):
        name = part.get("task")
        return ({name} if isinstance(name, str) else set()) | names_in(list(part.values()))
    return set().union(*map(names_in, part)) if isinstance(part, list | tuple) else set()


class _Producer:
    def __init__(self, real: Any, app: Any, capture: Capture) -> None:
        self._real, self._app, self._capture = real, app, capture

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def publish(self, body: Any, *, headers: dict[str, Any], **options: Any) -> None:
        if "task" not in headers:
            if "task" in body:
                raise ValueError("the app has task_protocol 1: set it to 2, Celery's default")
            return  # This is the `task-sent` event for monitors, and nothing was sent yet.
        content_type, encoding, data = serialization.dumps(body, options.pop("serializer"))
        data = data.encode(encoding) if isinstance(data, str) else data
        if method := options.pop("compression"):
            data, headers["compression"] = compression.compress(data, method)
        exchange = options.pop("exchange") or ""
        exchange, key = getattr(exchange, "name", exchange), options.pop("routing_key")
        queues = self._reached(exchange, key, options.pop("declare") or ())
        queue = queues.pop() if len(queues) == 1 else None
        envelope = {
            "content_type": content_type,
            "content_encoding": encoding,
            "headers": headers,
            "delivery_info": {"exchange": exchange, "routing_key": key},
            "properties": {
                name: value
                for name, value in options.items()
                if isinstance(value, _PROPERTIES) and name not in _SENDING
            },
        }
        message = TaskMessage(headers["task"], queue, bool(queue), json.dumps(envelope), data)
        self._capture.keep(message, headers)

    def _reached(self, exchange: str, key: str, declared: Any) -> set[str]:
        """Return the known queues that the broker would put the message in."""
        if not exchange:
            return {key}
        return {
            queue.name
            for queue in (*declared, *self._app.amqp.queues.values())
            for binding in queue.bindings or (queue,)
            if binding.exchange and binding.exchange.name == exchange
            if not queue.alias  # Each worker has its own copy of a `Broadcast` queue.
            if binding.exchange.type == "fanout" or topic_matches(binding.routing_key, key or "")
        }


def _unless_capturing(real: Callable[..., Any], instead: Callable[[Capture], Any]) -> Any:
    @wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return instead(capture) if (capture := current.get()) else real(*args, **kwargs)

    return call


def _stop_subscribing(backend: Any) -> None:
    """Redis would subscribe to each result, so `enqueue` would fail while it is down."""
    if backend.persistent and "on_task_call" not in vars(backend):
        for name in ("on_task_call", "add_pending_result"):
            setattr(backend, name, _unless_capturing(getattr(backend, name), lambda _: None))


_send_task = Celery.send_task


@wraps(_send_task)
def _send_or_capture(app: Any, name: str, *args: Any, **options: Any) -> Any:
    if (capture := current.get()) is None or not capture.wants(name):
        return _send_task(app, name, *args, **options)
    _stop_subscribing(app.backend)
    options.pop("connection", None)
    with app.producer_or_acquire(options.get("producer")) as real:
        options["producer"] = _Producer(real, app, capture)
        return _send_task(app, name, *args, **options)


Celery.send_task = _send_or_capture
canvas.uuid = _unless_capturing(canvas.uuid, Capture.next_id)
base.uuid = _unless_capturing(base.uuid, Capture.next_id)
