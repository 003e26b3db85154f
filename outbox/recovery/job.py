"""Recovery as a deployment runs it: under its own lease, with the broker, until caught up."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing

from outbox.dispatch.sending import ClosablePublisher
from outbox.dispatch.settle import settle
from outbox.leader import Elected, Election, Failed, Skipped, current_lease
from outbox.logs import Outage
from outbox.recovery.mongo import MongoRecoveryStore
from outbox.recovery.phases import RecoveryResult, recover
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.shards import EVERYTHING, Partition

log = logging.getLogger("outbox.recovery")


class RecoveryJob:
    def __init__(
        self,
        store: Store,
        publisher: ClosablePublisher,
        settings: Settings,
        node: str | None = None,
        partition: Partition = EVERYTHING,
    ) -> None:
        self._partition = partition
        self._store = store
        self._settings = settings
        self._node = node or "python -m recovery"
        self._publisher = publisher
        self._outage = Outage(log, "recover every stale claim")
        self._election = Election(
            store.leases,
            settings.lease_name("recover") + (f"-{partition.slot}" if partition.of > 1 else ""),
            lease_time=settings.lease_time,
            node=node,
            observer=store.stats.observe_election,
        )

    def run(
        self, *, catch_up: bool, stopping: Callable[[], bool] = lambda: False
    ) -> Elected[list[RecoveryResult]] | Skipped | Failed:
        """One pass. With `catch_up`, the next follows at once for as long as they are full."""
        with closing(self._publisher):
            outcome = self._election.run(lambda: self._passes(catch_up, stopping))
        # A worker's heartbeat already reports a MongoDB that cannot be reached for the lease.
        if isinstance(outcome, Failed) and outcome.started:
            self._outage.failed(outcome.error)
        return outcome

    def run_until(self, ended: threading.Event) -> None:
        while not ended.wait(self._settings.recovery_interval):
            self.run(catch_up=True, stopping=ended.is_set)

    def _passes(self, catch_up: bool, stopping: Callable[[], bool]) -> list[RecoveryResult]:
        store, limit = self._store, self._settings.recovery_batch_limit
        lease = current_lease()

        def should_stop() -> bool:
            return stopping() or lease.lost

        results: list[RecoveryResult] = []
        while True:
            result = recover(
                MongoRecoveryStore(store, self._settings, self._partition),
                self._publisher,
                batch_limit=limit,
                refill=self._settings.recovery_refill,
                should_stop=should_stop,
            )
            results.append(result)
            self._count(result)
            if result.error:
                self._outage.failed(result.error)
                return results
            if result.abandoned:
                settle(store, store.clock.now(), result.abandoned, self._partition)
            store.workers.note_pulse("recover", self._node, store.clock.now())
            if result.errors:
                self._outage.failed(next(iter(result.errors.values())))
            else:
                self._outage.ended()
            full = 0 < limit <= result.recovered + result.abandoned
            if not (catch_up and full) or should_stop():
                return results

    def _count(self, result: RecoveryResult) -> None:
        counts = result.counts()
        for name, count in counts.items():
            self._store.stats.count("recovery", count, result=name)
        if result.recovered or result.abandoned:
            log.info("stale claims: %s", ", ".join(f"{n} {name}" for name, n in counts.items()))
