"""Wakes the leader when an event is inserted. Polling finds whatever this misses."""

import logging
import threading
import time

from pymongo.errors import OperationFailure, PyMongoError

from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.store import Store

log = logging.getLogger(__name__)

# This many new events for one pass make a leader busy.
BUSY_EVENTS = 50

_NO_CHANGE_STREAMS = 40573
_REOPEN_WAIT = (0.1, 10.0)
_STEADY_AFTER = 5.0
_BUSY_FOR = 0.5


class Watcher:
    def __init__(self, store: Store, wake: threading.Event, ended: threading.Event) -> None:
        self._store = store
        self._wake = wake
        self._ended = ended
        self._busy_until = 0.0

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._busy_until

    def pause(self) -> None:
        """A busy leader polls without a break, and a notice of each insert would only cost CPU."""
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
            self._wake.set()  # for what was inserted while no stream was open
            unanswered = 0
            # A dropped collection ends the stream without an error.
            while stream.alive and not self.paused and not self._ended.is_set():
                if stream.try_next() is not None:
                    unanswered = unanswered + 1 if self._wake.is_set() else 0
                    if unanswered >= BUSY_EVENTS:
                        self.pause()
                    self._wake.set()
                outage.ended()
