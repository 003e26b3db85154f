"""Answers beat's ticks: tries for the lease, and if elected leads on a thread of its own.

A term outlasts the tick that began it, so there is no gap in which a new event would wait.
"""

import logging
import threading
import time
from concurrent.futures import Future

from outbox.dispatch.loop import PollLoop
from outbox.dispatch.result import ClosablePublisher
from outbox.leader import Election, Failed, current_lease
from outbox.logs import Outage, describe
from outbox.settings import Settings
from outbox.store import Store

log = logging.getLogger(__name__)


class Poller:
    def __init__(
        self, store: Store, publisher: ClosablePublisher, settings: Settings, node: str
    ) -> None:
        self._store = store
        self._publisher = publisher
        self._settings = settings
        self._node = node
        self._election = Election(
            store.leases,
            settings.lease_name("poll"),
            lease_time=settings.lease_time,
            node=node,
            observer=store.stats.observe_election,
        )
        self._outage = Outage(log, "try for the lease")
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._term: PollLoop | None = None
        self._stopping = False
        self.last_tick: float | None = None  # on the monotonic clock

    def tick(self) -> str:
        """Returns "elected", "leading", "skipped" or "failed"."""
        self.last_tick = time.monotonic()
        outcome: Future[str] = Future()
        with self._lock:
            if self._stopping or (self._thread and self._thread.is_alive()):
                return "leading" if self._term else "skipped"
            self._thread = threading.Thread(
                target=self._contend, args=[outcome], name="outbox-poll", daemon=True
            )
            self._thread.start()
        return outcome.result()

    def stop(self) -> bool:
        """End the term and release the lease. Returns whether this node was leading."""
        with self._lock:
            self._stopping = True
            term, thread = self._term, self._thread
        if term:
            term.end()
        if thread:
            thread.join(self._settings.mongo_timeout + self._settings.broker_timeout)
        return term is not None

    def _contend(self, outcome: Future[str]) -> None:
        result = None
        try:
            result = self._election.run(lambda: self._lead(outcome))
            if not isinstance(result, Failed):
                self._outage.ended()
            elif result.started:
                log.error("gave up the lease: %s", describe(result.error))
            else:
                self._outage.failed(result.error)
        finally:
            if not outcome.done():
                outcome.set_result("failed" if isinstance(result, Failed) else "skipped")

    def _lead(self, outcome: Future[str]) -> None:
        lease = current_lease()
        publisher = self._publisher
        with self._lock:
            if self._stopping:
                return
            self._term = term = PollLoop(self._store, publisher, self._settings, self._node)
        name = self._election.name
        log.info("elected: holds the lease %s with fencing number %d", name, lease.fencing_number)
        outcome.set_result("elected")
        try:
            term.serve(lambda: lease.lost)
        finally:
            self._term = None
            publisher.close()
            log.info("no longer holds the lease %s", name)
