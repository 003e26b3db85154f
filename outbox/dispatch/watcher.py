"""Tells a poller when an event is inserted. Polling finds whatever this misses."""

import logging
import threading
import time
from collections.abc import Callable

from pymongo.errors import OperationFailure, PyMongoError

from outbox.dispatch.tenant_turns import Partition
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.store import Store
from outbox.store.events.candidates import Candidate

log = logging.getLogger(__name__)

# This many new events for one pass make a poller busy.
BUSY_EVENTS = 50

_NO_CHANGE_STREAMS = 40573
_REOPEN_WAIT = (0.1, 10.0)
_STEADY_AFTER = 5.0
_BUSY_FOR = 0.5
# As many events of other partitions within this time make polling the cheaper way, too.
_FLOOD_WITHIN = 0.05


class Watcher:
    def __init__(
        self,
        store: Store,
        partition: Partition,
        wake: threading.Event,
        ended: threading.Event,
        on_foreign: Callable[[], None],
    ) -> None:
        self._store = store
        self._wake = wake
        self._ended = ended
        self._partition = partition
        self._on_foreign = on_foreign
        self._busy_until = 0.0
        self._lock = threading.Lock()
        self._announced: list[Candidate] | None = []

    def take(self) -> list[Candidate] | None:
        """The events that were inserted since the last call, or None if some went unseen."""
        with self._lock:
            announced, self._announced = self._announced, []
        return announced

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._busy_until

    def pause(self) -> None:
        """A busy poller polls without a break, and a notice of each insert would only cost CPU."""
        self._busy_until = time.monotonic() + _BUSY_FOR

    def run(self) -> None:
        outage = Outage(log, "watch for new events (polling covers for it)")
        early_ends = 0
        while not self._ended.is_set():
            opened = time.monotonic()
            try:
                self._watch(outage)
            except PyMongoError as error:
                if isinstance(error, OperationFailure) and error.code == _NO_CHANGE_STREAMS:
                    log.warning(
                        "MongoDB is a standalone server, with no change streams or transactions: "
                        "falling back to polling. Run it as a replica set to get both"
                    )
                    return
                if not self._ended.is_set():
                    outage.failed(error)
            if self.paused:
                while self.paused and not self._ended.wait(self._busy_until - time.monotonic()):
                    pass
            else:
                early_ends = early_ends + 1 if time.monotonic() - opened < _STEADY_AFTER else 1
                self._ended.wait(backoff(early_ends, *_REOPEN_WAIT))

    def _watch(self, outage: Outage) -> None:
        with self._store.event_queries.watch_inserts() as stream:
            self._announce(None)  # Events may have been inserted while no stream was open.
            foreign, counted_at = 0, time.monotonic()
            # A dropped collection ends the stream without an error.
            while stream.alive and not self.paused and not self._ended.is_set():
                change = stream.try_next()
                outage.ended()
                if change is None:
                    continue
                if self._partition.owns((event := Candidate.of(change["event"])).tenant):
                    self._announce(event)
                    continue
                self._on_foreign()
                if (foreign := foreign + 1) == BUSY_EVENTS:
                    if time.monotonic() - counted_at < _FLOOD_WITHIN:
                        self.pause()
                    foreign, counted_at = 0, time.monotonic()
            self._announce(None)

    def _announce(self, event: Candidate | None) -> None:
        with self._lock:
            if event is None or self._announced is None:
                self._announced = None
            elif len(self._announced) < BUSY_EVENTS:
                self._announced.append(event)
            else:
                self.pause()
                self._announced = None
        self._wake.set()
