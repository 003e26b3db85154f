"""Prometheus metrics. They come from MongoDB, so every server reports the whole deployment.

No label holds a tenant, an endpoint or a host: only the names of tasks add series.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import accumulate, product
from typing import Any, cast

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from outbox.manage import Admin
from outbox.manage.cluster import Cluster
from outbox.manage.status import Overview
from outbox.manage.tasks import count_tasks
from outbox.manage.views import TaskCounts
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
_TASK_STATES = ("scheduled", "waiting", "stranded", "running", "failed", "cancelled")

_MEANINGS = {
    "health": "1 if this check of /healthz passes.",
    "deliveries": "Deliveries by what they wait for, those in flight, and stored failed ones.",
    "stored_events": "Stored events that are not yet routed, matched no binding, or failed.",
    "counts_capped": "1 if a count of deliveries or stored events is only a lower bound.",
    "dead_letters": "Failed events that stay until they are replayed or discarded.",
    "oldest_due_age_seconds": "How long the oldest due delivery has waited, unless it is held.",
    "next_event_age_seconds": "Since the next event to be routed was written.",
    "endpoints": "Endpoints by their health.",
    "unsupported_endpoints": "Endpoints that a worker does not understand or lacks a library for.",
    "workers": "Live worker processes.",
    "worker_slots": "Deliveries that the live workers can hold at once.",
    "workers_with_problem": "Live workers that cannot do all of their job.",
    "silent_workers": "Workers whose heartbeat stopped within the last hour, without a goodbye.",
    "worker_disagreements": "Settings in which the live workers differ.",
    "leader": "1 if a worker holds the poll's lease.",
    "partitions": "Partitions in use, each of which needs a poller.",
    "partitions_without_poller": "Partitions whose slot of the poll's lease nobody holds.",
    "last_run_age_seconds": "Since the last tick, poll or recovery. +Inf if there was none.",
    "events": "Events by what routing made of them.",
    "attempts": "Attempts to deliver.",
    "attempt_duration_seconds": "How long attempts took.",
    "delivery_latency_seconds": "From routing to success.",
    "recovery": "Stale claims by what recovery did with them.",
    "publish_failures": "Delivery tasks that the broker did not take.",
    "elections": "Tries for a lease.",
    "leases_lost": "Leases that ended while their holder was working.",
    "takeovers": "Leases taken over from a holder that vanished.",
    "takeover_seconds": "Time without a holder, summed over takeovers.",
    "tasks": "Enqueued tasks by state. Those that are stranded wait, and no worker can run them.",
    "task_runs": "Runs of tasks.",
}


class _Scrape(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def render_metrics(store: Store, settings: Settings, health: HealthChecks) -> bytes:
    """Without MongoDB there is only `outbox_health`, which says so."""
    metrics = [_gauge("health", asdict(health), check=asdict(health))]
    if health.mongodb:
        found = Admin.from_store(store, settings, tenant=EVERY_TENANT).status.overview(minutes=1)
        totals = store.stats.totals()
        metrics += _work(found, store.retention.count_dead_letters(_MAX_DEAD_LETTERS))
        metrics += _processes(cast(Cluster, found.cluster))
        metrics += _totals(totals)
        metrics += _tasks(count_tasks(store), totals.get("tasks", {}))
    return generate_latest(_Scrape(metrics))


def _work(found: Overview, dead_letters: int) -> Iterator[Metric]:
    deliveries = {state: count.value for state, count in named_counts(found.deliveries).items()}
    events = {state: count["value"] for state, count in asdict(found.events).items()}
    counts = (named_counts(found.deliveries) | named_counts(found.events)).values()
    yield _gauge("deliveries", deliveries, state=deliveries)
    yield _gauge("stored_events", events, state=events)
    yield _gauge("counts_capped", any(count.accuracy == "at_least" for count in counts))
    yield _gauge("dead_letters", dead_letters)
    yield _gauge("oldest_due_age_seconds", found.deliveries.oldest_due_age)
    yield _gauge("next_event_age_seconds", found.next_event_age)
    yield _gauge("endpoints", found.endpoints, health=found.endpoints)


def _processes(cluster: Cluster) -> Iterator[Metric]:
    runs = {"tick": cluster.tick, "poll": cluster.poll, "recover": cluster.recovery}
    ages = {task: run.age if run else float("inf") for task, run in runs.items()}
    yield _gauge("unsupported_endpoints", len(cluster.unsupported_endpoints))
    yield _gauge("workers", len(cluster.workers))
    yield _gauge("worker_slots", sum(worker.slots for worker in cluster.workers))
    yield _gauge("workers_with_problem", sum(one.problem is not None for one in cluster.workers))
    yield _gauge("silent_workers", len(cluster.silent_workers))
    yield _gauge("worker_disagreements", len(cluster.disagreements))
    yield _gauge("leader", cluster.leader is not None)
    yield _gauge("partitions", cluster.partitions)
    yield _gauge("partitions_without_poller", len(cluster.vacant_partitions))
    yield _gauge("last_run_age_seconds", ages, task=ages)


def _totals(totals: Document) -> Iterator[Metric]:
    elections = totals.get("elections", {})

    def by_lease(field: str) -> Document:
        return {lease: counts.get(field) for lease, counts in elections.items()}

    yield _counter("events", totals.get("events"), outcome=_ROUTINGS)
    yield _counter("attempts", totals.get("attempts"), outcome=map(str, Outcome))
    yield _histogram("attempt_duration_seconds", DURATION_BUCKETS, totals.get("duration", {}))
    yield _histogram("delivery_latency_seconds", LATENCY_BUCKETS, totals.get("latency", {}))
    yield _counter("recovery", totals.get("recovery"), result=_RECOVERIES)
    yield _counter("publish_failures", totals.get("publish_failures"))
    yield _counter("elections", elections, lease=_LEASES, result=_ELECTIONS)
    yield _counter("leases_lost", by_lease("lost"), lease=_LEASES)
    yield _counter("takeovers", by_lease("takeover_latency"), lease=_LEASES)
    yield _counter("takeover_seconds", by_lease("takeover_seconds"), lease=_LEASES)


def _tasks(counts: Iterable[TaskCounts], totals: Document) -> Iterator[Metric]:
    states = {one.name: asdict(one) for one in counts}
    runs = {name: totals.get(digest(name)) for name in states}
    yield _gauge("tasks", states, task=states, state=_TASK_STATES)
    yield _counter("task_runs", runs, task=runs, outcome=("succeeded", "failed"))


def _metric(kind: type[Any], name: str, values: Any, **labels: Iterable[str]) -> Metric:
    """Give a series for each combination of the labels' values.

    `values` is a number, within one level of dictionaries for each label. What it lacks is 0.
    """
    metric = kind(f"outbox_{name}", _MEANINGS[name], labels=list(labels))
    for keys in product(*labels.values()):
        value = values
        for key in keys:
            value = (value or {}).get(key)
        metric.add_metric(keys, value or 0)
    return cast(Metric, metric)


_gauge = partial(_metric, GaugeMetricFamily)
_counter = partial(_metric, CounterMetricFamily)


def _histogram(name: str, bounds: tuple[float, ...], stored: Document) -> Metric:
    counts = accumulate(stored.get(bucket, 0) for bucket in bucket_names(bounds))
    limits = [*map(floatToGoString, bounds), "+Inf"]
    buckets = list(zip(limits, counts, strict=True))
    return HistogramMetricFamily(f"outbox_{name}", _MEANINGS[name], buckets, stored.get("sum", 0))
