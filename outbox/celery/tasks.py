"""The three tasks, and the worker step that they rely on."""

from typing import Any

from outbox.celery.application import app
from outbox.celery.step import NodeStep, running_node
from outbox.celery.transport.publisher import DELIVER_TASK, POLL_TASK, RECOVER_TASK
from outbox.errors import ConfigurationError

app.steps["worker"].add(NodeStep)


@app.task(name=POLL_TASK, shared=False)  # type: ignore[untyped-decorator]
def poll() -> str:
    """Try for the leader lease. The winner polls until it loses the lease or stops."""
    return running_node().poller.tick()


@app.task(name=RECOVER_TASK, shared=False)  # type: ignore[untyped-decorator]
def recover() -> Any:
    """Republish or reset stale claims, unless another node is at it."""
    return running_node().recover()


@app.task(name=DELIVER_TASK, shared=False, Strategy="outbox.celery.strategy:deliver")  # type: ignore[untyped-decorator]
def deliver(event_id: str, delivery_id: str, token: str) -> None:
    """A worker never calls this: the task's strategy hands each message to the event loop."""
    raise ConfigurationError(
        f"{DELIVER_TASK} runs only in a worker. In a test, use outbox.testing.drain"
    )
