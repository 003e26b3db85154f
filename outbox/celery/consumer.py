"""Celery's consumer, made to wait out a broker outage quietly and to come back soon."""

import logging
import time
from typing import Any

from celery.worker import consumer
from celery.worker.state import maybe_shutdown
from kombu.exceptions import ConnectionError as AMQPConnectionError

from outbox.celery.transport.connection import connect
from outbox.logs import Outage

log = logging.getLogger("outbox.worker")

# A broker that takes connections but refuses work, such as a replica, fails sooner than this.
_STEADY_SECONDS = 3.0
_CHECK_SECONDS = 1.0


class Consumer(consumer.Consumer):  # type: ignore[misc]
    _checks: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._outage = Outage(log, "take tasks from OUTBOX_BROKER_URL")
        # Workers share nothing but MongoDB, and each of these would slow every reconnect.
        options = kwargs.get("worker_options") or {}
        kwargs["worker_options"] = options | {"without_mingle": True, "without_gossip": True}
        super().__init__(*args, **kwargs)
        # Celery's pool of producers would stay with the broker that it first met.
        self.app.control.mailbox.producer_pool = None
        for name in ("celery.worker.loops", "celery.worker.request"):
            logging.getLogger(name).addFilter(shorten_lost_connection)

    def connection_for_read(self, heartbeat: float | None = None, **_: Any) -> Any:
        """Each try chooses the broker anew."""
        while True:
            connection = connect(self.app.settings, heartbeat=heartbeat)
            try:
                return connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
            except (*self.connection_errors, *self.channel_errors) as error:
                self._back_off(error)

    connection_for_write = connection_for_read

    def on_connection_error_before_connected(self, error: Exception) -> None:
        self._back_off(error)

    def on_connection_error_after_connected(self, error: Exception) -> None:
        celery_log = logging.getLogger("celery.worker.consumer.consumer")
        celery_log.disabled = True  # its line would come with every try
        try:
            super().on_connection_error_after_connected(error)
        finally:
            celery_log.disabled = False
        self._back_off(error)

    def on_ready(self) -> None:
        failures = self._outage.failures

        def note_if_steady() -> None:
            if self._outage.failures == failures:
                self._outage.ended()

        self.timer.call_after(_STEADY_SECONDS, note_if_steady)
        if self._checks:
            self._checks.cancel()
        self._checks = self.timer.call_repeatedly(_CHECK_SECONDS, self._check_connection)
        super().on_ready()

    def _check_connection(self) -> None:
        """A connection error that a timer raises makes Celery connect again."""
        if self.connection is None or self.task_consumer is None:
            return
        if self.connection.should_fail_back():
            raise ConnectionAbortedError("a broker that comes earlier in the list works again")
        if self.connection.transport.driver_type == "redis":  # RabbitMQ has heartbeats
            self.task_consumer.channel.check_alive()

    def _back_off(self, error: Exception) -> None:
        time.sleep(self._outage.failed(error))
        maybe_shutdown()


def shorten_lost_connection(record: logging.LogRecord) -> bool:
    """Celery logs a traceback when an acknowledgement meets a dead connection. A line says it."""
    if record.exc_info and isinstance(record.exc_info[1], (OSError, AMQPConnectionError)):
        record.exc_info = None
    return True
