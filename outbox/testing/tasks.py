"""Assertions on the Celery tasks of `Outbox.enqueue`."""

from dataclasses import dataclass, fields
from typing import Any

from outbox.errors import InvalidInput
from outbox.model.tasks import TASKS_TENANT
from outbox.testing.database import AnyDatabase, opened, stored_events
from outbox.testing.events import SHOWN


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
    from outbox.publishing.signatures import stored_tasks  # it loads Celery

    known = {field.name for field in fields(EnqueuedTask)}
    if unknown := expected.keys() - known:
        raise InvalidInput(f"a task has no {sorted(unknown)}: use any of {sorted(known)}")
    if task is not None:
        expected["name"] = getattr(task, "name", task)
    if "args" in expected:
        expected["args"] = tuple(expected["args"])
    with opened(db, collection_prefix=collection_prefix) as (store, settings):
        events = [event for event in stored_events(store, settings) if event.tenant == TASKS_TENANT]
    tasks = (
        EnqueuedTask(
            name=step["task"],
            task_id=step["options"].pop("task_id"),
            args=tuple(step["args"]),
            kwargs=step["kwargs"],
            options=step["options"],
            event_id=event.event_id,
            ordering_key=event.ordering_key,
        )
        for event in events
        for step in stored_tasks(event)
    )
    return [one for one in tasks if all(getattr(one, n) == v for n, v in expected.items())]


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
        lines = [f"\n  {t.name} {t.args!r:.200} {t.kwargs!r:.200}" for t in tasks[-SHOWN:]]
        name = getattr(task, "name", task) or "any task"
        raise AssertionError(
            f"expected {count} of {name}{f' with {expected}' if expected else ''}, but found "
            f"{len(found)}. The outbox holds {len(tasks)}:{''.join(lines)}"
        )
    return found


def assert_not_enqueued(db: AnyDatabase, task: Any = None, **expected: Any) -> None:
    __tracebackhide__ = True
    assert_enqueued(db, task, count=0, **expected)
