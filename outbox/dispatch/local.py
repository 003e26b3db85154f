"""Routing and delivering in one process, with no broker, for `outbox.testing`."""

import queue
from collections.abc import Mapping, Sequence

from outbox.delivery.engine import Engine
from outbox.dispatch.context import Context, DispatchState
from outbox.dispatch.dispatch import dispatch
from outbox.dispatch.settle import settle
from outbox.dispatch.throttle import Throttle
from outbox.dispatch.upkeep import CHORES, remove_finished
from outbox.errors import OutboxError
from outbox.handlers import Handler
from outbox.model.delivery import Claim
from outbox.model.job import Report
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity

MAX_ROUNDS = 10_000


def deliver_due(store: Store, settings: Settings, handlers: Mapping[str, Handler]) -> list[Report]:
    """Work until nothing is due, and return the reports in the order in which they ended."""
    state = DispatchState(store, Capacity(settings.worker_slots, handlers=frozenset(handlers)))
    worker = _Worker(store, settings, handlers)
    try:
        for _ in range(MAX_ROUNDS):
            if not _round(store, settings, state, worker):
                return worker.reports
    finally:
        worker.engine.stop(settings.shutdown_timeout)
    raise OutboxError(f"still busy after {MAX_ROUNDS:,} rounds: does a handler publish in a loop?")


def _round(store: Store, settings: Settings, state: DispatchState, worker: "_Worker") -> bool:
    """Returns whether it did anything."""
    clock = store.clock
    more = [chore(store, settings, clock.now()) for chore in CHORES if chore is not remove_finished]
    state.budget.throttle = Throttle()
    state.endpoint_turns.resting.clear()
    result = dispatch(Context(store, worker, clock, settings, state))
    worker.wait()
    settled = settle(store, clock.now(), settings.batch_size)
    return bool(result.events or result.claimed or result.more or settled.deliveries or any(more))


class _Worker:
    """Stands in for the broker: claims go straight to an engine."""

    def __init__(self, store: Store, settings: Settings, handlers: Mapping[str, Handler]) -> None:
        self._incoming: queue.SimpleQueue[Sequence[Report]] = queue.SimpleQueue()
        self._submitted = self._continued = 0
        self.reports: list[Report] = []
        self.engine = Engine(store, settings, "drain", handlers, self)

    def publish(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        self._submitted += len(claims)
        for claim in claims:
            self.engine.submit(claim)
        self.engine.wake()
        return {}

    def received(self, claim: Claim) -> None:
        self._continued += 1

    def started(self, claims: Sequence[Claim]) -> None:
        """Only the end of a claim matters here."""

    def finished(self, reports: Sequence[Report]) -> None:
        self._incoming.put(reports)

    def wait(self) -> None:
        while len(self.reports) < self._submitted + self._continued:
            self.reports += self._incoming.get()
