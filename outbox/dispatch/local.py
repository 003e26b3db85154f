"""Routing and delivering in one process, with no broker, for `outbox.testing`."""

from collections.abc import Callable, Mapping, Sequence

from outbox.delivery.engine import Engine
from outbox.dispatch.dispatcher import Dispatcher
from outbox.dispatch.settle import settle
from outbox.dispatch.upkeep import chores_of, sample_backlog
from outbox.errors import OutboxError
from outbox.handlers import Handler
from outbox.model.delivery import Claim
from outbox.model.hints import Hints
from outbox.model.job import Report
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity
from outbox.store.shards import Partition

MAX_ROUNDS = 10_000
_ANY_BURST = 1e9  # Rate limits do not apply.


def deliver_due(store: Store, settings: Settings, handlers: Mapping[str, Handler]) -> list[Report]:
    """Work until nothing is due, and return the reports in the order in which they ended."""
    capacity = Capacity(settings.worker_slots, handlers=frozenset(handlers))
    worker = _Worker(store, settings, handlers)
    chores = [chore for chore in chores_of(Partition()) if chore is not sample_backlog]
    try:
        for _ in range(MAX_ROUNDS):
            more = [chore(store, settings, store.clock.now()) for chore in chores]
            poller = Dispatcher(
                store, settings, worker, lambda: capacity, Partition(), burst=_ANY_BURST
            )
            worker.tell, earlier = poller.tell, len(worker.reports)
            poller.run(until=lambda: len(worker.reports) == worker.taken)
            # A delivery that ended before its event was marked ROUTED has been put off for a while.
            if ended := [report.claim.delivery_id for report in worker.reports[earlier:]]:
                settle(store, store.clock.now(), len(ended), ended)
            if not (poller.progress or any(more)):
                return worker.reports
    finally:
        worker.engine.stop(settings.shutdown_timeout)
    raise OutboxError(f"still busy after {MAX_ROUNDS:,} rounds: does a handler publish in a loop?")


class _Worker:
    """Stands in for the broker: claims go straight to an engine, and hints straight back."""

    tell: Callable[[Hints], None]

    def __init__(self, store: Store, settings: Settings, handlers: Mapping[str, Handler]) -> None:
        self._published = self._continued = 0
        self.reports: list[Report] = []
        self.engine = Engine(store, settings, "drain", handlers, self)

    @property
    def taken(self) -> int:
        return self._published + self._continued

    def publish(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        self._published += len(claims)
        for claim in claims:
            self.engine.submit(claim)
        self.engine.wake()
        return {}

    def received(self, claim: Claim) -> None:
        self._continued += 1

    def started(self, claims: Sequence[Claim]) -> None:
        self.tell(Hints(started=[claim.delivery_id for claim in claims]))

    def finished(self, reports: Sequence[Report]) -> None:
        self.reports += reports
        self.tell(Hints.of(reports))
