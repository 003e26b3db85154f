"""The three tasks. The two ticks leave a log line and a row in Flower only when they have news."""

import logging
from typing import Any

from outbox.celery.step import running_node
from outbox.celery.transport.publisher import DELIVER_TASK, POLL_TASK, RECOVER_TASK
from outbox.errors import ConfigurationError

_last_results: dict[str, object] = {}


def register(app: Any) -> None:
    for name, tick in ((POLL_TASK, poll), (RECOVER_TASK, recover)):
        app.task(tick, name=name, shared=False, bind=True, send_events=False)
    app.task(deliver, name=DELIVER_TASK, shared=False, Strategy="outbox.celery.strategy:deliver")
    for logger in ("celery.worker.strategy", "celery.app.trace"):
        logging.getLogger(logger).addFilter(_is_not_routine)


def poll(task: Any) -> str:
    """Try for the leader lease. The winner polls until it loses the lease or stops."""
    result = running_node().poller.tick()
    _show_news(task, result)
    return result


def recover(task: Any) -> Any:
    """Republish or reset stale claims, unless another node is at it."""
    result = running_node().recover()
    _show_news(task, result)
    return result


def deliver(event_id: str, delivery_id: str, token: str) -> None:
    """A worker never calls this: the task's strategy hands each message to the event loop."""
    raise ConfigurationError(
        f"{DELIVER_TASK} runs only in a worker. In a test, use outbox.testing.drain"
    )


def _show_news(task: Any, result: str | dict[str, int]) -> None:
    if isinstance(result, dict):
        is_news = any(result.values())
    else:
        is_news = result not in ("leading", "skipped", _last_results.get(task.name))
    _last_results[task.name] = result
    if is_news:
        running_node().task_events.ticked(task.name, task.request.id, repr(result))


def _is_not_routine(record: logging.LogRecord) -> bool:
    """Celery logs that each tick was received and that it succeeded. Its errors still pass."""
    task = getattr(record, "data", {}).get("name")
    return record.levelno > logging.INFO or task not in (POLL_TASK, RECOVER_TASK)
