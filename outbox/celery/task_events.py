"""Task events for Flower, sent in batches from a thread that nothing waits for."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from celery.events.event import get_exchange
from celery.utils.time import utcoffset
from kombu import Producer
from pydantic_core import to_json

from outbox.celery.transport.connection import LazyProducer, connect
from outbox.celery.transport.publisher import DELIVER_TASK
from outbox.model.delivery import Claim
from outbox.model.job import Report
from outbox.settings import Settings
from outbox.threads import start_thread

_FLUSH_SECONDS = 0.25
_MAX_BATCH = 500
# While the broker is away the oldest are dropped. The record of attempts is in MongoDB.
_MAX_UNSENT = 20_000

_News = Claim | Report | dict[str, Any]


class TaskEvents:
    def __init__(self, app: Any, settings: Settings, hostname: str) -> None:
        self._app = app
        self._settings = settings
        self._hostname = hostname
        self._consumer: Any = None
        self._producer = LazyProducer(settings, self._open)
        self._unsent: deque[tuple[float, _News]] = deque(maxlen=_MAX_UNSENT)
        self._stopped = threading.Event()
        self._thread = start_thread("outbox-monitor", self._run)

    def follow(self, consumer: Any) -> None:
        """Send events whenever Celery sends its own, which Flower can switch on and off.

        The application's Flower cannot reach a worker under `install(app)`, so that always sends.
        """
        self._consumer = None if self._app.host else consumer

    def ticked(self, task: str, task_id: str, result: str) -> None:
        now = time.time()
        self._unsent.append((now, {"type": "task-received", "uuid": task_id, "name": task}))
        self._unsent.append((now, {"type": "task-succeeded", "uuid": task_id, "result": result}))

    def received(self, claim: Claim) -> None:
        self._unsent.append((time.time(), claim))

    def finished(self, reports: Sequence[Report]) -> None:
        now = time.time()
        self._unsent.extend((now, report) for report in reports)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(self._settings.broker_timeout)

    def _run(self) -> None:
        while not self._stopped.wait(_FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        dispatcher = getattr(self._consumer, "event_dispatcher", None)
        if dispatcher and dispatcher.groups and "task" not in dispatcher.groups:
            self._unsent.clear()
        while self._unsent:
            batch = [self._unsent.popleft() for _ in range(min(len(self._unsent), _MAX_BATCH))]
            common = {"hostname": self._hostname, "pid": os.getpid(), "utcoffset": utcoffset()}
            forward = self._app.clock.forward
            events = [
                {"timestamp": at, "clock": forward(), **common, **_fields(item)}
                for at, item in batch
            ]
            headers = {"hostname": self._hostname}
            try:
                self._producer.publish(to_json(events), routing_key="task.multi", headers=headers)
            except Exception:  # the consumer reports a broker that is away
                self._producer.close()
                return

    def _open(self) -> Any:
        """Open a producer to where Flower listens, which may be the application's broker."""
        if host := self._app.host:
            connection = host.connection_for_write(transport_options={"max_retries": 0})
        else:
            connection = connect(self._settings)
        name = (host or self._app).conf.event_exchange
        return Producer(connection, exchange=get_exchange(connection, name=name))


def _fields(item: _News) -> dict[str, Any]:
    """Flower gets no event for a start, which would add half again to their number."""
    if isinstance(item, dict):
        return item
    if isinstance(item, Claim):
        args = repr((item.event_id, item.delivery_id))
        return {"type": "task-received", "uuid": item.task_id, "name": DELIVER_TASK, "args": args}
    uuid, summary = item.claim.task_id, item.summary
    if item.succeeded:
        return {"type": "task-succeeded", "uuid": uuid, "result": summary, "runtime": item.duration}
    if item.succeeded is None:
        unharmed = {"terminated": False, "signum": None, "expired": False}
        return {"type": "task-revoked", "uuid": uuid, **unharmed}
    return {"type": "task-failed", "uuid": uuid, "exception": summary, "traceback": None}
