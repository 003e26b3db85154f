"""The overview: what is waiting, what is moving, and who does the work."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from outbox.errors import InvalidInput
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.backlog import Backlog, Count, EventCounts
from outbox.store.monitoring.series import KEEP_POINTS, LIVE_CAP, Point, named_counts

__all__ = ["Backlog", "Count", "Overview", "Point", "cluster", "endpoint_backlogs", "overview"]

MAX_MINUTES = KEEP_POINTS // timedelta(minutes=1)
_SMALLEST_CAP = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Leader:
    node: str
    since: datetime
    expires_at: datetime
    fencing_number: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker:
    name: str
    slots: int
    handlers: tuple[str, ...]
    seen_at: datetime
    broker: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Pulse:
    """When a periodic job last ran, and where."""

    at: datetime
    age: float
    worker: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster:
    """The processes of one environment. It names hosts, so show it to the administrator alone."""

    environment: str
    lease: str
    leader: Leader | None
    workers: tuple[Worker, ...]
    tick: Pulse | None
    poll: Pulse | None
    recovery: Pulse | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Overview:
    now: datetime
    tenant: str | None
    events: EventCounts
    next_event_age: float | None  # of the next to be routed; known only for all tenants together
    deliveries: Backlog
    endpoints: dict[str, int]  # healthy, failing, paused, disabled
    series: list[Point]
    cluster: Cluster


def overview(
    store: Store, settings: Settings, *, tenant: str | None = None, minutes: int = 60
) -> Overview:
    """Of all tenants, or of one. Counts stop at a cap."""
    if not 1 <= minutes <= MAX_MINUTES:
        raise InvalidInput(f"the charts cover 1 to {MAX_MINUTES:,} minutes, not {minutes}")
    now, backlogs = store.clock.now(), store.stats.backlogs
    events = backlogs.events(tenant, LIVE_CAP)
    if tenant is None:
        deliveries = backlogs.of_all(now, LIVE_CAP)
        sampled = store.stats.series.sampled_counts(now)
        events = replace(events, **_from_sample(events, sampled))
        deliveries = replace(deliveries, **_from_sample(deliveries, sampled))
    else:
        deliveries = backlogs.of_tenant(tenant, now, LIVE_CAP)
    return Overview(
        now=now,
        tenant=tenant,
        events=events,
        next_event_age=backlogs.next_event_age(now) if tenant is None else None,
        deliveries=deliveries,
        endpoints=store.stats.health.counts(tenant, now),
        series=store.stats.series.read(tenant, now, minutes),
        cluster=cluster(store, settings),
    )


def endpoint_backlogs(store: Store, endpoint_ids: Collection[str]) -> dict[str, Backlog]:
    """For one page of endpoints, by id. The more endpoints, the lower the cap of each count."""
    cap = max(_SMALLEST_CAP, LIVE_CAP // max(1, len(endpoint_ids)) // 100 * 100)
    return store.stats.backlogs.of_endpoints(endpoint_ids, store.clock.now(), cap)


def cluster(store: Store, settings: Settings) -> Cluster:
    now, lease = store.clock.now(), settings.lease_name("poll")
    leaders = (
        Leader(
            node=holder.node,
            since=holder.acquired_at,
            expires_at=holder.expires_at,
            fencing_number=holder.fencing_number,
        )
        for holder in store.leases.snapshot(lease)
        if holder.name == lease and not holder.released
    )
    workers = (
        Worker(
            name=row["_id"],
            slots=row["slots"],
            handlers=tuple(row["handlers"]),
            seen_at=row["seenAt"],
            broker=row.get("broker"),
        )
        for row in store.workers.alive(now)
    )
    pulses = {
        job: Pulse(
            at=row["at"], age=max(0.0, (now - row["at"]).total_seconds()), worker=row["worker"]
        )
        for job, row in store.workers.pulses().items()
    }
    return Cluster(
        environment=settings.environment,
        lease=lease,
        leader=next(leaders, None),
        workers=tuple(sorted(workers, key=lambda worker: worker.name)),
        tick=pulses.get("tick"),
        poll=pulses.get("poll"),
        recovery=pulses.get("recover"),
    )


def _from_sample(part: Backlog | EventCounts, sampled: dict[str, int]) -> dict[str, Any]:
    """Where a count stopped at its cap, the leader's last full count says more."""
    return {
        name.removeprefix("events_"): Count(sampled[name], "sampled")
        for name, count in named_counts(part).items()
        if count.accuracy == "at_least" and sampled.get(name, 0) > count.value
    }
