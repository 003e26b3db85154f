"""Beat's scheduler. It keeps no file, so any number may run, and it outlives a broker outage."""

import logging
import time
from typing import Any

from celery import beat

from outbox.celery.transport.connection import LazyProducer
from outbox.logs import Outage

log = logging.getLogger("outbox.beat")

_CLOCK_STEP_SECONDS = 0.5


class Scheduler(beat.Scheduler):  # type: ignore[misc]
    producer = None  # Celery's own would reconnect, with a traceback, for each tick

    def __init__(self, app: Any, *args: Any, **kwargs: Any) -> None:
        self._producer = LazyProducer(app.settings)
        self._outage = Outage(log, "send ticks to OUTBOX_BROKER_URL")
        self._clock_offset = time.time() - time.monotonic()
        super().__init__(app, *args, **kwargs)

    def setup_schedule(self) -> None:
        super().setup_schedule()
        log.info(
            "ticking every %gs for the lease %s",
            self.app.settings.poll_interval,
            self.app.settings.lease_name("poll"),
        )

    def tick(self, *args: Any, **kwargs: Any) -> float:
        """Celery goes by the wall clock: if that is set back, it sends nothing for as long."""
        offset = time.time() - time.monotonic()
        if offset < self._clock_offset - _CLOCK_STEP_SECONDS:
            for entry in self.schedule.values():
                entry.last_run_at = entry.default_now()
            self._heap = None
        self._clock_offset = offset
        # The clock may be set back in the middle of this tick, too.
        return min(float(super().tick(*args, **kwargs)), float(self.app.settings.poll_interval))

    def adjust(self, n: float, drift: float = 0) -> float:
        """Celery wakes 10 ms early, and then spins until the tick is due."""
        return n

    def install_default_entries(self, data: Any) -> None:
        """Celery's one entry cleans a result backend, and there is none."""

    def apply_entry(self, entry: Any, producer: Any = None) -> None:
        try:
            self.apply_async(entry, producer=self._producer.get(), advance=False)
        except Exception as error:
            self._outage.failed(error.__context__ or error)
            self._producer.close()
        else:
            self._outage.ended()
