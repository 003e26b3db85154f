"""Celery's consumer, made to wait out a broker outage quietly and to come back soon."""

import logging
import time
from typing import Any

from celery.worker import consumer
from celery.worker.state import maybe_shutdown

from outbox.logs import Outage
from outbox.model.backoff import backoff

log = logging.getLogger("outbox.worker")

_RETRY_WAIT = (0.1, 2.0)
# A broker that takes connections but refuses work, such as a replica, fails sooner than this.
_STEADY_AFTER = 3.0


class Consumer(consumer.Consumer):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._outage = Outage(log, "take tasks from OUTBOX_BROKER_URL")
        # Workers share nothing but MongoDB, and each of these would slow every reconnect.
        options = kwargs.get("worker_options") or {}
        kwargs["worker_options"] = options | {"without_mingle": True, "without_gossip": True}
        super().__init__(*args, **kwargs)

    def ensure_connected(self, connection: Any) -> Any:
        while True:
            try:
                return connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
            except (*self.connection_errors, *self.channel_errors) as error:
                self._back_off(error)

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

        self.timer.call_after(_STEADY_AFTER, note_if_steady)
        super().on_ready()

    def _back_off(self, error: Exception) -> None:
        self._outage.failed(error)
        time.sleep(backoff(self._outage.failures, *_RETRY_WAIT))
        maybe_shutdown()
