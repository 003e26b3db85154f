"""This process's election figures as Prometheus metrics."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from outbox.leader.metrics import election_totals

if TYPE_CHECKING:
    from prometheus_client import Metric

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
        from prometheus_client.core import CounterMetricFamily, SummaryMetricFamily

        by_name = election_totals().items()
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
