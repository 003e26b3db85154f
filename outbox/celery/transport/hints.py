"""Carries hints from every worker to every poller, over a fanout exchange that stores nothing."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from kombu import Consumer, Exchange, Producer, Queue
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from outbox.celery.transport.connection import LazyProducer, connect, discard
from outbox.logs import Outage
from outbox.model.delivery import Claim
from outbox.model.hints import Hints
from outbox.model.job import Report
from outbox.settings import Settings
from outbox.threads import start_thread

log = logging.getLogger(__name__)

_READER = TypeAdapter(Hints)
_GATHER_SECONDS = 0.05  # A hint that frees no room waits this long for others.
# A subscription can die without an error, so one that has been silent for this long is renewed.
_SILENT_SECONDS = 10.0
_MAX_UNREAD = 10_000


class HintChannel:
    """Any thread may send. It never waits for the broker, and drops what the broker refuses."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._exchange = Exchange(f"outbox.{settings.environment}.hints", "fanout", durable=True)
        self._unsent: queue.SimpleQueue[Hints] = queue.SimpleQueue()
        self._has_news, self._is_urgent = threading.Event(), threading.Event()
        self._is_closed = False
        self._thread = start_thread("outbox-hints", self._run)

    def started(self, claims: Sequence[Claim]) -> None:
        self.send(Hints(started=[claim.delivery_id for claim in claims]))

    def finished(self, reports: Sequence[Report]) -> None:
        self.send(Hints.of(reports))

    def send(self, hints: Hints) -> None:
        if any(hints):
            self._unsent.put(hints)
            if hints.returned or hints.due or not all(hint.next_id for hint in hints.ended):
                self._is_urgent.set()
            self._has_news.set()

    def close(self) -> None:
        self._is_closed = True
        self._is_urgent.set()
        self._has_news.set()
        self._thread.join(self._settings.broker_timeout)

    def listen(self, tell: Callable[[Hints], None], ended: threading.Event) -> None:
        outage = Outage(log, "hear from the workers (polling covers for it)")
        while not ended.is_set():
            connection = connect(self._settings)
            try:
                self._listen(connection, tell, ended, outage)
            except Exception as error:  # kombu's transports share no root error
                ended.wait(outage.failed(error))
            finally:
                discard(connection, self._settings)

    def _listen(
        self, connection: Any, tell: Callable[[Hints], None], ended: threading.Event, outage: Outage
    ) -> None:
        name, heard_at = f"{self._exchange.name}.{uuid.uuid4().hex}", time.monotonic()
        own = Queue(name, self._exchange, exclusive=True, durable=False, max_length=_MAX_UNREAD)

        def on_message(message: Any) -> None:
            with suppress(ValidationError):
                tell(_READER.validate_json(message.body))

        with Consumer(connection.default_channel, [own], no_ack=True, on_message=on_message):
            while not (ended.is_set() or connection.should_fail_back()):
                try:
                    connection.drain_events(timeout=0.5)
                    heard_at = time.monotonic()
                except TimeoutError:
                    if time.monotonic() - heard_at > _SILENT_SECONDS:
                        break
                outage.ended()
        own(connection.default_channel).delete()

    def _run(self) -> None:
        producer = LazyProducer(self._settings, self._open)
        while not (self._is_closed and self._unsent.empty()):
            self._has_news.wait()
            self._is_urgent.wait(_GATHER_SECONDS)
            self._has_news.clear()
            self._is_urgent.clear()
            if not (batch := [self._unsent.get() for _ in range(self._unsent.qsize())]):
                continue
            started, ended, returned, due = zip(*batch, strict=True)
            hints = [list(chain(*started)), list(chain(*ended)), any(returned), list(chain(*due))]
            try:
                producer.publish(to_json(hints))
            except Exception:  # The consumer reports a broker that is away.
                producer.close()
        producer.close()

    def _open(self) -> Any:
        return Producer(connect(self._settings).default_channel, self._exchange)
