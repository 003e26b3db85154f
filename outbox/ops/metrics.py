"""Prometheus metrics. They come from MongoDB, so every server reports the whole deployment.

No label holds a tenant, an endpoint or a host: only the names of tasks add series.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import accumulate
from typing import cast

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from outbox.manage import Admin
from outbox.manage.cluster import Cluster
from outbox.manage.status import Overview
from outbox.manage.task_views import TaskCounts
from outbox.manage.tasks import count_tasks
from outbox.model.names import EVERY_TENANT
from outbox.model.reply import Outcome
from outbox.model.tasks import digest
from outbox.ops.health import HealthChecks
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.monitoring.series import named_counts
from outbox.store.monitoring.stats import DURATION_BUCKETS, LATENCY_BUCKETS, bucket_names

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MAX_DEAD_LETTERS = 10_000
_ROUTINGS = ("routed", "unrouted", "filtered", "malformed")
_RECOVERIES = ("republished", "reset", "skipped", "failed", "abandoned")
_LEASES = ("poll", "recover")
_ELECTIONS = ("elected", "skipped", "failed")
_LEASE_COUNTERS = {
    "leases_lost": ("lost", "Leases that ended while their holder was working."),
    "takeovers": ("takeover_latency", "Leases taken over from a holder that vanished."),
    "takeover_seconds": ("takeover_seconds", "Time without a holder, summed over takeovers."),
}


class _Scrape(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def render_metrics(store: Store, settings: Settings, health: HealthChecks) -> bytes:
    """Without MongoDB there is only `outbox_health`, which says so."""
    metrics = [_gauges("health", "1 if this check of /healthz passes.", "check", asdict(health))]
    if health.mongodb:
        found = Admin.from_store(store, settings, tenant=EVERY_TENANT).status.overview(minutes=1)
        metrics += _state(found, cast(Cluster, found.cluster))
        meaning = "Failed events that stay until they are replayed or discarded."
        dead_letters = store.retention.count_dead_letters(_MAX_DEAD_LETTERS)
        metrics.append(GaugeMetricFamily("outbox_dead_letters", meaning, dead_letters))
        totals = store.stats.totals()
        metrics += [*_totals(totals), *_tasks(count_tasks(store), totals.get("tasks", {}))]
    return generate_latest(_Scrape(metrics))


def _state(found: Overview, cluster: Cluster) -> Iterator[Metric]:
    deliveries, events = named_counts(found.deliveries), asdict(found.events)
    counts = [*deliveries.values(), *named_counts(found.events).values()]
    pulses = {"tick": cluster.tick, "poll": cluster.poll, "recover": cluster.recovery}
    yield _gauges(
        "deliveries",
        "Deliveries by what they wait for, those in flight, and stored failed ones.",
        "state",
        {state: count.value for state, count in deliveries.items()},
    )
    yield _gauges(
        "stored_events",
        "Stored events that are not yet routed, matched no binding, or failed.",
        "state",
        {state: count["value"] for state, count in events.items()},
    )
    yield _gauges("endpoints", "Endpoints by their health.", "health", found.endpoints)
    yield _gauges(
        "last_run_age_seconds",
        "Since beat's last tick, the last poll and the last recovery. +Inf if there was none.",
        "task",
        {task: pulse.age if pulse else float("inf") for task, pulse in pulses.items()},
    )
    plain = {
        "counts_capped": (
            any(count.accuracy == "at_least" for count in counts),
            "1 if a count of deliveries or stored events is only a lower bound.",
        ),
        "oldest_due_age_seconds": (
            found.deliveries.oldest_due_age or 0,
            "How long the oldest due delivery has waited. Held ones are left out.",
        ),
        "next_event_age_seconds": (
            found.next_event_age or 0,
            "Since the next event to be routed was written.",
        ),
        "workers": (len(cluster.workers), "Live worker processes."),
        "worker_slots": (
            sum(worker.slots for worker in cluster.workers),
            "Deliveries that the live workers can hold at once.",
        ),
        "leader": (cluster.leader is not None, "1 if a worker holds the poll's lease."),
        "partitions": (cluster.partitions, "Partitions in use, each of which needs a poller."),
        "partitions_without_poller": (
            len(cluster.vacant_partitions),
            "Partitions whose slot of the poll's lease nobody holds.",
        ),
        "workers_with_problem": (
            sum(worker.problem is not None for worker in cluster.workers),
            "Live workers that cannot do all of their job.",
        ),
        "silent_workers": (
            len(cluster.silent_workers),
            "Workers whose heartbeat stopped within the last hour, without a goodbye.",
        ),
        "worker_disagreements": (
            len(cluster.disagreements),
            "Settings in which the live workers differ, counting their release as one.",
        ),
        "unsupported_endpoints": (
            len(cluster.unsupported_endpoints),
            "Endpoints that a live worker does not understand or lacks a library for.",
        ),
    }
    for name, (value, meaning) in plain.items():
        yield GaugeMetricFamily(f"outbox_{name}", meaning, value)


def _totals(totals: Document) -> Iterator[Metric]:
    labelled = {
        "events": ("Events by what routing made of them.", "outcome", _ROUTINGS),
        "attempts": ("Attempts to deliver.", "outcome", tuple(map(str, Outcome))),
        "recovery": ("Stale claims by what recovery did with them.", "result", _RECOVERIES),
    }
    for name, (meaning, label, values) in labelled.items():
        counter = CounterMetricFamily(f"outbox_{name}", meaning, labels=[label])
        for value in values:
            counter.add_metric([value], totals.get(name, {}).get(value, 0))
        yield counter
    yield CounterMetricFamily(
        "outbox_publish_failures",
        "Delivery tasks that the broker did not take.",
        totals.get("publish_failures", 0),
    )
    yield from _elections({lease: totals.get("elections", {}).get(lease, {}) for lease in _LEASES})
    yield _histogram(
        "attempt_duration", "How long attempts took.", DURATION_BUCKETS, totals.get("duration", {})
    )
    yield _histogram(
        "delivery_latency", "From routing to success.", LATENCY_BUCKETS, totals.get("latency", {})
    )


def _tasks(counts: Iterable[TaskCounts], totals: Document) -> list[Metric]:
    meaning = "Enqueued tasks by state. Those that are stranded wait, and no worker can run them."
    states = GaugeMetricFamily("outbox_tasks", meaning, labels=["task", "state"])
    runs = CounterMetricFamily("outbox_task_runs", "Runs of tasks.", labels=["task", "outcome"])
    for one in counts:
        for state in ("scheduled", "waiting", "stranded", "running", "failed", "cancelled"):
            states.add_metric([one.name, state], getattr(one, state))
        for outcome in ("succeeded", "failed"):
            runs.add_metric([one.name, outcome], totals.get(digest(one.name), {}).get(outcome, 0))
    return [states, runs]


def _elections(by_lease: Mapping[str, Document]) -> Iterator[Metric]:
    elections = CounterMetricFamily(
        "outbox_elections", "Tries for a lease.", labels=["lease", "result"]
    )
    for lease, counts in by_lease.items():
        for result in _ELECTIONS:
            elections.add_metric([lease, result], counts.get(result, 0))
    yield elections
    for name, (stored, meaning) in _LEASE_COUNTERS.items():
        counter = CounterMetricFamily(f"outbox_{name}", meaning, labels=["lease"])
        for lease, counts in by_lease.items():
            counter.add_metric([lease], counts.get(stored, 0))
        yield counter


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"outbox_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


def _histogram(name: str, meaning: str, bounds: tuple[float, ...], stored: Document) -> Metric:
    counts = accumulate(stored.get(bucket, 0) for bucket in bucket_names(bounds))
    limits = [*map(floatToGoString, bounds), "+Inf"]
    buckets = list(zip(limits, counts, strict=True))
    return HistogramMetricFamily(f"outbox_{name}_seconds", meaning, buckets, stored.get("sum", 0))
