"""A Celery signature as an event, and back. Only `enqueue` and its handler load this module."""

import inspect
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from celery.canvas import Signature
from kombu import Queue, serialization
from kombu.exceptions import ContentDisallowed, KombuError

from outbox.errors import InvalidEvent
from outbox.handlers import Reject, Retry
from outbox.model.event import Event
from outbox.model.fields import read_key
from outbox.model.payload import as_utc
from outbox.model.tasks import TASKS_EXCHANGE, TASKS_TENANT
from outbox.publishing.documents import Key, NewEvent

Plain = dict[str, Any]

_TASK_IDS = uuid.UUID("b1f4b0c6-52f3-4d0e-8f55-7c1f0a9d3e42")
_ENCODING, _APP = "celery-content-encoding", "celery-app"


def task_event(
    signature: Any, event_id: Key | None, ordering_key: Key | None
) -> tuple[NewEvent, str]:
    """Return the event for a signature, and the id that `apply_async` would give its result."""
    if not isinstance(signature, Signature):
        raise InvalidEvent(
            f"enqueue takes a signature, not a {type(signature).__name__}: write my_task.s(...)"
        )
    app, plain = signature.app, _copy(signature)
    first, last = _end(plain, 0), _end(plain, -1)
    task = app.tasks.get(first["task"])
    if not first["subtask_type"] and task is not None and task.typing:
        _check_arguments(task, first)
    # The ids derive from the eventId, so a repeated call returns those of the stored task.
    seed = read_key("event_id", event_id) or str(uuid.uuid4())
    if event_id is None:
        event_id = seed
        last["options"].setdefault("task_id", seed)
    for position, step in enumerate(_steps(plain)):
        step["options"].setdefault("task_id", str(uuid.uuid5(_TASK_IDS, f"{position}/{seed}")))
    starts = [start for step in (plain, first) if (start := _fix_times(step["options"]))]
    serializer = first["options"].get("serializer") or plain["options"].get("serializer")
    serializer = serializer or (task.serializer if task else None) or app.conf.task_serializer
    try:
        content_type, encoding, body = serialization.dumps(plain, serializer)
    except KombuError as error:
        raise InvalidEvent(
            f"the serializer {serializer!r} cannot write the task {first['task']}: {error}. "
            "Convert that argument, as you would for .delay()"
        ) from None
    event = NewEvent(
        first["task"],
        body,
        event_id=event_id,
        ordering_key=ordering_key,
        tenant=TASKS_TENANT,
        exchange=TASKS_EXCHANGE,
        content_type=content_type,
        headers={_ENCODING: encoding} | ({_APP: app.main} if task and _is_named(app) else {}),
        not_before=starts[0] if starts else None,
    )
    return event, last["options"]["task_id"]


def read_signature(event: Event, app: Any) -> Any:
    """Return the stored signature, bound to `app`, if the app accepts its serializer."""
    owner = event.headers.get(_APP, app.main)
    if owner != app.main and event.routing_key not in app.tasks:
        raise Retry(f"the task belongs to the Celery app {owner!r}, and this worker has another")
    accepted = serialization.prepare_accept_content(
        {*app.conf.accept_content, app.conf.task_serializer}
    )
    try:
        plain = serialization.loads(
            event.body, event.content_type, event.headers.get(_ENCODING), accept=accepted
        )
    except ContentDisallowed:
        raise Reject(
            f"the app does not accept {event.content_type}: add it to accept_content, and replay"
        ) from None
    return Signature.from_dict(plain, app=app)


def stored_tasks(event: Event) -> list[Plain]:
    """List the tasks of an event that this very program has enqueued, for its tests."""
    encoding = event.headers.get(_ENCODING)
    plain = serialization.loads(event.body, event.content_type, encoding, force=True)
    return [step for step in _steps(plain) if not step["subtask_type"]]


def _copy(signature: Any) -> Plain:
    """Copy all that we change, so that the caller can use the signature again."""
    plain: Plain = {"subtask_type": None, **signature}
    plain["args"], plain["kwargs"] = list(plain["args"]), dict(plain["kwargs"])
    options = plain["options"] = {n: v for n, v in plain["options"].items() if v is not None}
    if isinstance(options.get("queue"), Queue):
        options["queue"] = options["queue"].name
    parts = plain["kwargs"]
    if plain["subtask_type"] in ("chain", "group"):
        parts["tasks"] = [_copy(task) for task in parts["tasks"]]
    elif plain["subtask_type"] == "chord":
        header = parts["header"]
        parts["header"] = _copy(header) if isinstance(header, dict) else list(map(_copy, header))
        if parts["body"] is None:
            raise InvalidEvent("the chord has no body: write chord(header, body)")
        parts["body"] = _copy(parts["body"])
    return plain


def _steps(plain: Plain) -> Iterator[Plain]:
    """Yield each task and group of a canvas. A chain or a chord has no id of its own."""
    kind, parts = plain["subtask_type"], plain["kwargs"]
    if kind not in ("chain", "chord"):
        yield plain
    if kind == "chord":
        header = parts["header"]
        inner = [*([header] if isinstance(header, dict) else header), parts["body"]]
    else:
        inner = parts["tasks"] if kind in ("chain", "group") else []
    for step in inner:
        yield from _steps(step)


def _end(plain: Plain, position: int) -> Plain:
    """Return the first (0) or the last (-1) step of a canvas."""
    if plain["subtask_type"] == "chain":
        if not plain["kwargs"]["tasks"]:
            raise InvalidEvent("the chain is empty: give it a task")
        return _end(plain["kwargs"]["tasks"][position], position)
    if plain["subtask_type"] == "chord" and position == -1:
        return _end(plain["kwargs"]["body"], position)
    return plain


def _check_arguments(task: Any, plain: Plain) -> None:
    try:
        inspect.signature(task.run).bind(*plain["args"], **plain["kwargs"])
    except TypeError as error:
        raise InvalidEvent(f"the arguments do not fit the task {task.name}: {error}") from None


def _fix_times(options: Plain) -> datetime | None:
    """Count `countdown` and `expires` from now, not from the hand-over, and return the eta."""
    now = datetime.now(UTC)
    if countdown := options.pop("countdown", None):
        options["eta"] = _moment("countdown", countdown, now)
    times = {name: _moment(name, options[name], now) for name in {"eta", "expires"} & {*options}}
    options |= {name: time.isoformat() for name, time in times.items()}
    return times.get("eta")


def _moment(name: str, value: Any, now: datetime) -> datetime:
    try:
        if isinstance(value, int | float) and name != "eta":
            return now + timedelta(seconds=value)
        return as_utc(value if isinstance(value, datetime) else datetime.fromisoformat(value))
    except (TypeError, ValueError, OverflowError):
        raise InvalidEvent(
            f"{name} cannot be {value!r:.100}: give a datetime as eta, and seconds as countdown"
        ) from None


def _is_named(app: Any) -> bool:
    return app.main not in (None, "__main__", "default")
