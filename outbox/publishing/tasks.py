"""Turning a Celery signature into events. Only `enqueue` loads this module, and so Celery."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from celery.canvas import Signature
from celery.result import GroupResult
from kombu.exceptions import EncodeError, SerializerNotInstalled

from outbox.errors import InvalidEvent, TooLarge
from outbox.model.fields import read_key
from outbox.model.tasks import TaskMessage, first_step_id
from outbox.publishing.capture import Capture, capturing, names_in, to_event
from outbox.publishing.documents import Key, NewEvent

MAX_MESSAGES = 10_000


def task_events(
    signature: Any, tenant: str, event_id: Key | None, ordering_key: Key | None, track: bool
) -> tuple[list[NewEvent], str]:
    """Return an event for each message that `.delay()` would send, and the id of its result."""
    if not isinstance(signature, Signature):
        raise InvalidEvent(
            f"enqueue takes a signature, not a {type(signature).__name__}: write my_task.s(...)"
        )
    if event_id == "":
        raise InvalidEvent("event_id is empty: give a value, or leave it out for the default")
    key = read_key("event_id", event_id)
    sent: list[tuple[TaskMessage, dict[str, Any]]] = []

    def keep(message: TaskMessage, headers: dict[str, Any]) -> None:
        if len(sent) == MAX_MESSAGES:
            raise TooLarge(f"the group is over the limit of {MAX_MESSAGES:,} tasks: split it")
        if track and not message.tracked:
            raise InvalidEvent(
                f"the task {message.name} is not routed to exactly one of the app's queues, so no "
                "one worker can answer for it: give it a queue, or pass track=False"
            )
        sent.append((message, headers))

    seed = repr((tenant, key, sorted(names_in(signature)))) if key else uuid.uuid4().hex
    capture = Capture(seed, keep)
    try:
        with capturing(capture), _not_eager(signature.app):
            result = signature.clone().apply_async()
    except InvalidEvent:
        raise
    except (TypeError, ValueError, AttributeError, EncodeError, SerializerNotInstalled) as error:
        raise InvalidEvent(f"Celery refuses the task, as it would for .delay(): {error}") from error
    if result is None:
        raise InvalidEvent("the chain is empty: give it a task")
    if (flow := result.id) not in capture.ids:
        # The caller's own id may differ between calls with one `event_id`, or recur without one.
        flow = capture.next_id() if key else f"{flow}:{capture.next_id()}"
    leads_to_flow = track and flow == result.id and not isinstance(result, GroupResult)
    name = partial(first_step_id, flow, leads_to_flow=leads_to_flow)
    events = [
        to_event(
            message._replace(tracked=track, flow=flow, key=key),
            headers,
            flow if headers["id"] == result.id else name(position),
            ordering_key,
        )
        for position, (message, headers) in enumerate(sent)
    ]
    return events, result.id


@contextmanager
def _not_eager(app: Any) -> Iterator[None]:
    """Under a test's `task_always_eager` the task would run now, before its transaction commits."""
    if not app.conf.task_always_eager:
        yield
        return
    name = f"{app.namespace}_TASK_ALWAYS_EAGER" if app.namespace else "task_always_eager"
    app.conf[name] = False
    try:
        yield
    finally:
        app.conf[name] = True
