"""Answers beat's ticks: tries for the slots of the poll lease, and polls on a thread for each.

A poller outlasts the tick that began it, so there is no gap in which a new event would wait.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Protocol

from outbox.dispatch import partitions
from outbox.dispatch.dispatcher import Dispatcher
from outbox.dispatch.sending import ClosablePublisher
from outbox.dispatch.upkeep import run_chores
from outbox.dispatch.watcher import watch_inserts
from outbox.leader import Election, Failed, Lease, current_lease
from outbox.logs import Outage, describe
from outbox.model.hints import Hints
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity, WorkerRow
from outbox.store.shards import Partition
from outbox.threads import start_thread

log = logging.getLogger(__name__)

# This node's own fetch may swallow one of the ticks that it sends for a successor.
_HANDOVER_TICKS = 3
# A node gives up at most one slot in this many ticks, for the sake of an even share.
_TICKS_BETWEEN_HANDOVERS = 3


class TickPublisher(ClosablePublisher, Protocol):
    def tick(self) -> None:
        """Ask a worker to try for the poll lease."""


class HintChannel(Protocol):
    def send(self, hints: Hints) -> None: ...

    def listen(self, tell: Callable[[Hints], None], ended: threading.Event) -> None: ...


class Poller:
    def __init__(
        self,
        store: Store,
        new_publisher: Callable[[], TickPublisher],
        hints: HintChannel,
        settings: Settings,
        node: str,
        recover: Callable[[Partition, threading.Event], None],
    ) -> None:
        self._recover = recover
        self._store = store
        self._new_publisher = new_publisher
        self._hints = hints
        self._settings = settings
        self._node = node
        self._outage = Outage(log, "try for the lease")
        self._lock = threading.Lock()
        self._contending = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._loops: dict[int, Dispatcher] = {}  # By fencing number.
        self._stopping = False
        self._handed_over_at = float("-inf")
        self.last_tick: float | None = None  # On the monotonic clock.

    def tick(self) -> str:
        """Returns "elected", "leading", "skipped" or "failed"."""
        self.last_tick = time.monotonic()
        outcomes = []
        abstains = self.last_tick < self._handed_over_at + self._settings.poll_interval
        if not abstains and self._contending.acquire(blocking=False):
            try:
                while len(self._loops) < self._settings.pollers:
                    outcomes.append(self._try_for_a_slot())
                    if outcomes[-1] != "elected":
                        break
            finally:
                self._contending.release()
        for outcome in ("elected", "failed"):
            if outcome in outcomes:
                return outcome
        return "leading" if self._loops else "skipped"

    def stop(self) -> bool:
        """End every poller and release its slot. Returns whether this node had any."""
        with self._lock:
            self._stopping = True
            loops, threads = list(self._loops.values()), list(self._threads)
        for loop in loops:
            loop.close()
        for thread in threads:
            thread.join(self._settings.mongo_timeout + self._settings.broker_timeout)
        return bool(loops)

    def call_successor(self) -> None:
        """Ask the workers to try for the free slots now, without waiting for beat."""
        with suppress(Exception), closing(self._new_publisher()) as publisher:
            for _ in range(_HANDOVER_TICKS):
                publisher.tick()

    def _try_for_a_slot(self) -> str:
        outcome: Future[str] = Future()
        thread = threading.Thread(target=self._run, args=[outcome], name="outbox-poll", daemon=True)
        with self._lock:
            if self._stopping:
                return "skipped"
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        return outcome.result()

    def _run(self, outcome: Future[str]) -> None:
        store, settings = self._store, self._settings
        failed = True
        try:
            count = partitions.in_use(store, settings)
            election = Election(
                store.leases,
                settings.lease_name("poll"),
                lease_time=settings.lease_time,
                slots=count,
                node=self._node,
                observer=store.stats.observe_election,
            )
            result = election.run(lambda: self._lead(current_lease(), count, outcome))
            if not isinstance(result, Failed):
                failed = False
                self._outage.ended()
            elif result.started:
                log.error("gave up the lease: %s", describe(result.error))
            else:
                self._outage.failed(result.error)
        except Exception as error:
            self._outage.failed(error)
        finally:
            if not outcome.done():
                outcome.set_result("failed" if failed else "skipped")
            elif not failed and not self._stopping and time.monotonic() < self._next_handover():
                self.call_successor()

    def _lead(self, lease: Lease, count: int, outcome: Future[str]) -> None:
        partition, name = Partition(lease.slot, count), lease.name
        if not partitions.others_agree(self._store, lease, partition):
            return
        if count > 1:
            name += f" for partition {lease.slot + 1} of {count}"
        store, ended = self._store, threading.Event()

        def capacity() -> Capacity:
            workers = store.workers.alive(now := store.clock.now())
            store.workers.note_pulse("poll", self._node, now)
            if not self._should_keep_slot(lease, count, workers):
                loop.close()
            return Capacity.of(workers)

        with closing(self._new_publisher()) as publisher:
            loop = Dispatcher(
                store,
                self._settings,
                publisher,
                capacity,
                partition,
                lease_lost=lambda: lease.lost,
                send_hints=self._hints.send if count > 1 else lambda hints: None,
            )
            with self._lock:
                if self._stopping:
                    return
                self._loops[lease.fencing_number] = loop
            log.info(
                "elected: holds the lease %s with fencing number %d", name, lease.fencing_number
            )
            outcome.set_result("elected")
            jobs: dict[str, Callable[[], None]] = {
                "watch": lambda: watch_inserts(store, partition, loop.tell, ended),
                "hints": lambda: self._hints.listen(loop.tell, ended),
                "upkeep": lambda: run_chores(store, self._settings, partition, loop.outage, ended),
                "recover": lambda: self._recover(partition, ended),
            }
            for job, work in jobs.items():
                start_thread(f"outbox-{job}", work)
            try:
                loop.run()
            finally:
                ended.set()
                with self._lock:
                    del self._loops[lease.fencing_number]
                log.info("no longer holds the lease %s", name)

    def _should_keep_slot(self, lease: Lease, count: int, workers: list[WorkerRow]) -> bool:
        if (agreed := partitions.agreed(self._settings, workers)) != count:
            log.info("stepping down, since the workers now agree on %d pollers", agreed)
            return False
        with self._lock:
            is_newest = len(self._loops) > 1 and lease.fencing_number == max(self._loops)
        if not is_newest or time.monotonic() < self._next_handover():
            return True
        if not partitions.holds_too_many(self._store, self._settings, self._node, workers):
            return True
        self._handed_over_at = time.monotonic()
        return False

    def _next_handover(self) -> float:
        return self._handed_over_at + _TICKS_BETWEEN_HANDOVERS * self._settings.poll_interval
