"""Assertions on the Celery tasks of `Outbox.enqueue`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outbox.model.event import Event
from outbox.model.tasks import TASKS_EXCHANGE, TaskMessage
from outbox.testing.database import AnyDatabase, opened, stored_events
from outbox.testing.matching import read_expected, wrong_count


@dataclass(frozen=True, slots=True)
class EnqueuedTask:
    name: str
    task_id: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]  # such as `queue`, or `eta` as text
    event_id: str
    ordering_key: str | None


def enqueued(
    db: AnyDatabase, task: Any = None, *, collection_prefix: str | None = None, **expected: Any
) -> list[EnqueuedTask]:
    """List the committed tasks, oldest first, with an entry for each task of a chain or group.

    `task` is a task or its name. `expected` narrows them by any field of `EnqueuedTask`.
    """
    expected = read_expected(expected, EnqueuedTask)
    if task is not None:
        expected["name"] = getattr(task, "name", task)
    if "args" in expected:
        expected["args"] = tuple(expected["args"])
    with opened(db, collection_prefix=collection_prefix) as (store, settings):
        events = [
            event for event in stored_events(store, settings) if event.exchange == TASKS_EXCHANGE
        ]
    tasks: dict[tuple[str, str], EnqueuedTask] = {}
    for one in (one for event in events for one in _tasks_of(event)):
        tasks.setdefault((one.task_id, one.name), one)  # Each member of a chord carries its body.
    return [one for one in tasks.values() if all(getattr(one, n) == v for n, v in expected.items())]


def _tasks_of(event: Event) -> Iterator[EnqueuedTask]:
    """Yield the task of the message, and then those that it carries: its chain and chord."""
    from kombu import Message
    from kombu.utils import json

    stored = TaskMessage.decode(event.body)
    envelope = json.loads(stored.envelope)
    message = Message(stored.body, **envelope, accept={envelope["content_type"]})
    (args, kwargs, embed), headers = message.payload, message.headers
    options = message.properties | {"queue": stored.queue, "headers": headers}
    options |= {name: headers[name] for name in ("eta", "expires") if headers[name]}
    own = {"task": stored.name, "args": args, "kwargs": kwargs}
    left = [own | {"options": options | {"task_id": headers["id"]}}]
    left += [*reversed(embed["chain"] or ()), *filter(None, [embed["chord"]])]
    while left:
        step = left.pop(0)
        if step.get("subtask_type") in ("chain", "group", "chord"):
            inner = step["kwargs"].get("tasks") or step["kwargs"].get("header") or []
            inner = [inner] if isinstance(inner, dict) else list(inner)
            left[:0] = inner + ([body] if (body := step["kwargs"].get("body")) else [])
            continue
        task_id = step["options"].pop("task_id", "")
        call = (tuple(step["args"]), step["kwargs"], step["options"])
        yield EnqueuedTask(
            step["task"], task_id, *call, stored.key or stored.flow, event.ordering_key
        )


def assert_enqueued(
    db: AnyDatabase,
    task: Any,
    *,
    count: int = 1,
    collection_prefix: str | None = None,
    **expected: Any,
) -> list[EnqueuedTask]:
    """Assert that exactly `count` tasks match, as for `enqueued`, and return them."""
    __tracebackhide__ = True
    found = enqueued(db, task, collection_prefix=collection_prefix, **expected)
    if len(found) != count:
        tasks = enqueued(db, collection_prefix=collection_prefix)
        held = [f"{t.name} {t.args!r:.200} {t.kwargs!r:.200}" for t in tasks]
        name = getattr(task, "name", task) or "any task"
        raise AssertionError(wrong_count(f"{count} of {name}", expected, len(found), held))
    return found


def assert_not_enqueued(db: AnyDatabase, task: Any = None, **expected: Any) -> None:
    __tracebackhide__ = True
    assert_enqueued(db, task, count=0, **expected)
