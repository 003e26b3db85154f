"""Counts the events of this process's elections by name, and exports them to Prometheus."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from outbox.leader.lease import Lease

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger("outbox.leader")

MAX_NAMES = 1000
OTHER_NAMES = "(other)"

Kind = Literal[
    "attempt",
    "elected",
    "skipped",
    "failed",
    "lost",
    "ownership_change",
    "body_duration",
    "takeover_latency",
]


@dataclass(frozen=True)
class ElectionEvent:
    """One event for an observer. Only `body_duration` and `takeover_latency` have `seconds`."""

    name: str
    kind: Kind
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Totals:
    """The events of one election name, summed since the process started."""

    attempts: int = 0
    elected: int = 0
    skipped: int = 0
    failed: int = 0
    lost: int = 0
    ownership_changes: int = 0
    bodies: int = 0
    body_seconds: float = 0.0
    takeovers: int = 0
    takeover_seconds: float = 0.0


_COUNTED_IN = {
    "attempt": "attempts",
    "ownership_change": "ownership_changes",
    "body_duration": "bodies",
    "takeover_latency": "takeovers",
}
_TIMED_IN = {"body_duration": "body_seconds", "takeover_latency": "takeover_seconds"}


class Tally:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, Totals] = {}
        self.leases: set[Lease] = set()

    def add(self, event: ElectionEvent) -> None:
        with self._lock:
            name = event.name
            if name not in self._totals and len(self._totals) >= MAX_NAMES:
                name = OTHER_NAMES
            totals = self._totals.get(name, Totals())
            count = _COUNTED_IN.get(event.kind, event.kind)
            changes = {count: getattr(totals, count) + 1}
            if timed := _TIMED_IN.get(event.kind):
                changes[timed] = getattr(totals, timed) + event.seconds
            self._totals[name] = replace(totals, **changes)

    def read(self) -> dict[str, Totals]:
        with self._lock:
            return dict(self._totals)


_TALLY = Tally()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_TALLY.reset)


def election_totals() -> dict[str, Totals]:
    """Return this process's figures by election name."""
    return _TALLY.read()


@contextmanager
def counted_as_leading(lease: Lease) -> Iterator[None]:
    """Count the lease in the gauge `outbox_leader_leading` during the block, until it is lost."""
    _TALLY.leases.add(lease)
    try:
        yield
    finally:
        _TALLY.leases.discard(lease)


class Reporter:
    """Passes each event to the tally and the observer, whose errors are only logged."""

    def __init__(self, name: str, observer: Callable[[ElectionEvent], object] | None) -> None:
        self._name = name
        self._observer = observer
        self._log_level = logging.WARNING

    def __call__(self, kind: Kind, seconds: float | None = None) -> None:
        event = ElectionEvent(self._name, kind, seconds)
        _TALLY.add(event)
        if self._observer is None:
            return
        try:
            self._observer(event)
        except Exception as error:
            log.log(self._log_level, "the observer of %r raised %r", self._name, error)
            self._log_level = logging.DEBUG


_COUNTERS = {
    "attempts": "Elections entered.",
    "elected": "Elections won.",
    "skipped": "Elections left to another node.",
    "failed": "Elections in which the backend or the action raised.",
    "lost": "Leases that ended before their action did.",
    "ownership_changes": "Slots won that another node held last.",
}
_SUMMARIES = {
    "body_duration": ("bodies", "body_seconds", "How long actions ran."),
    "takeover_latency": (
        "takeovers",
        "takeover_seconds",
        "From a vanished holder's last renewal to its successor's election.",
    ),
}


class PrometheusCollector:
    """Register one with `prometheus_client.REGISTRY.register(PrometheusCollector())`."""

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import (
            CounterMetricFamily,
            GaugeMetricFamily,
            SummaryMetricFamily,
        )

        by_name = election_totals().items()
        held = [lease.name for lease in _TALLY.leases.copy() if not lease.lost]
        gauge = GaugeMetricFamily("outbox_leader_leading", "Leases held now.", labels=["name"])
        for name, _ in by_name:
            gauge.add_metric([name], held.count(name))
        yield gauge
        for metric, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"outbox_leader_{metric}", meaning, labels=["name"])
            for name, totals in by_name:
                counter.add_metric([name], getattr(totals, metric))
            yield counter
        for metric, (count, total, meaning) in _SUMMARIES.items():
            summary = SummaryMetricFamily(
                f"outbox_leader_{metric}_seconds", meaning, labels=["name"]
            )
            for name, totals in by_name:
                summary.add_metric([name], getattr(totals, count), getattr(totals, total))
            yield summary
