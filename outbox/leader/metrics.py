"""Counts the events of this process's elections by name, and exports them to Prometheus."""

import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from prometheus_client import Metric

    from outbox.leader.lease import Lease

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


# For each kind: the field of `Totals` that counts it, the one that sums its time, and its meaning.
_FIGURES: dict[Kind, tuple[str, str | None, str]] = {
    "attempt": ("attempts", None, "Elections entered."),
    "elected": ("elected", None, "Elections won."),
    "skipped": ("skipped", None, "Elections left to another node."),
    "failed": ("failed", None, "Elections in which the backend or the action raised."),
    "lost": ("lost", None, "Leases that ended before their action did."),
    "ownership_change": ("ownership_changes", None, "Slots won that another node held last."),
    "body_duration": ("bodies", "body_seconds", "How long actions ran."),
    "takeover_latency": ("takeovers", "takeover_seconds", "From a last renewal to a takeover."),
}


class Tally:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[str, Any] = defaultdict(Counter)
        self.leases: set[Lease] = set()  # An action runs under each of these.

    def add(self, event: ElectionEvent) -> None:
        count, seconds, _ = _FIGURES[event.kind]
        with self._lock:
            has_room = event.name in self._sums or len(self._sums) < MAX_NAMES
            sums = self._sums[event.name if has_room else OTHER_NAMES]
            sums[count] += 1
            if seconds:
                sums[seconds] += event.seconds

    def read(self) -> dict[str, Totals]:
        with self._lock:
            return {name: Totals(**sums) for name, sums in self._sums.items()}


TALLY = Tally()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TALLY.reset)


def election_totals() -> dict[str, Totals]:
    """Return this process's figures by election name."""
    return TALLY.read()


class Reporter:
    """Passes each event to the tally and the observer, whose errors are only logged."""

    def __init__(self, name: str, observer: Callable[[ElectionEvent], object] | None) -> None:
        self._name = name
        self._observer = observer
        self._log_level = logging.WARNING

    def __call__(self, kind: Kind, seconds: float | None = None) -> None:
        event = ElectionEvent(self._name, kind, seconds)
        TALLY.add(event)
        if self._observer is None:
            return
        try:
            self._observer(event)
        except Exception as error:
            log.log(self._log_level, "the observer of %r raised %r", self._name, error)
            self._log_level = logging.DEBUG


class PrometheusCollector:
    """Register one with `prometheus_client.REGISTRY.register(PrometheusCollector())`."""

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import core

        by_name = election_totals().items()
        held = [lease.name for lease in TALLY.leases.copy() if not lease.lost]
        gauge = core.GaugeMetricFamily("outbox_leader_leading", "Leases held now.", labels=["name"])
        for name, _ in by_name:
            gauge.add_metric([name], held.count(name))
        yield gauge
        for kind, (count, seconds, meaning) in _FIGURES.items():
            family = core.SummaryMetricFamily if seconds else core.CounterMetricFamily
            suffix = f"{kind}_seconds" if seconds else count
            metric = family(f"outbox_leader_{suffix}", meaning, labels=["name"])
            for name, totals in by_name:
                figures = [getattr(totals, field) for field in (count, seconds) if field]
                metric.add_metric([name], *figures)
            yield metric
