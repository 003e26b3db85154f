"""The overview: what is waiting, what is moving, and who does the work."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from outbox.manage.cluster import Cluster, read_cluster
from outbox.manage.scope import Scope
from outbox.model.names import EVERY_TENANT, Status
from outbox.model.numbers import whole_number
from outbox.store import Store
from outbox.store.deliveries.rows import key_of
from outbox.store.monitoring.backlog import Backlog, Count, EventCounts
from outbox.store.monitoring.health import EndpointName
from outbox.store.monitoring.series import KEEP_POINTS, LIVE_CAP, Point, named_counts

MAX_MINUTES = KEEP_POINTS // timedelta(minutes=1)
_SMALLEST_CAP = 100
_MOST_UNSUPPORTED = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Overview:
    now: datetime
    tenant: str | None
    events: EventCounts
    next_event_age: float | None  # This age is known only for all tenants together.
    deliveries: Backlog
    endpoints: dict[str, int]  # Endpoints are counted by their health.
    series: list[Point]
    cluster: Cluster | None  # Only the administrator sees the cluster.


@dataclass(frozen=True, slots=True, kw_only=True)
class StuckKey:
    """An ordering key whose events wait behind a delivery that has failed or is being retried."""

    key: str
    endpoint_id: str
    endpoint: str
    endpoint_tenant: str
    delivery_id: str
    has_failed: bool


class StatusReports:
    """`admin.status`. It only reads, so unlike the rest of `Admin` it creates no missing index."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._store = scope.connection.store
        self._tenant = None if scope.tenant == EVERY_TENANT else scope.tenant

    def overview(self, *, minutes: int = 60) -> Overview:
        """Count what is waiting, up to a cap, and chart the last `minutes`."""
        self._require_overview()
        whole_number("minutes", minutes, 1, MAX_MINUTES)
        now, stats, tenant = self._store.clock.now(), self._store.stats, self._tenant
        events = stats.backlogs.events(tenant, LIVE_CAP)
        if tenant is None:
            deliveries = stats.backlogs.of_all(now, LIVE_CAP)
            sampled = stats.series.sampled_counts(now)
            events = replace(events, **_from_sample(events, sampled))
            deliveries = replace(deliveries, **_from_sample(deliveries, sampled))
        else:
            visible = self._scope.visible_deliveries()
            deliveries = stats.backlogs.of_tenant(tenant, now, LIVE_CAP, visible)
        return Overview(
            now=now,
            tenant=tenant,
            events=events,
            next_event_age=stats.backlogs.next_event_age(now) if tenant is None else None,
            deliveries=deliveries,
            endpoints=stats.health.counts(tenant, now),
            series=stats.series.read(tenant, now, minutes),
            cluster=self.cluster(),
        )

    def cluster(self) -> Cluster | None:
        """The cluster names hosts, so a tenant's token gets None."""
        if self._scope.restricted:
            return None
        ids = self._store.stats.health.with_problem(_MOST_UNSUPPORTED)
        found = self._store.endpoints.load(ids, with_target=False).values()
        unsupported = sorted(found, key=lambda endpoint: (endpoint.tenant, endpoint.name))
        return read_cluster(self._store, self._scope.settings, unsupported)

    def backlogs(self, endpoint_ids: Collection[str]) -> dict[str, Backlog]:
        """Each endpoint's backlog, keyed by its id. With more endpoints, counts stop sooner."""
        scope, backlogs, visible = self._scope, self._store.stats.backlogs, endpoint_ids
        scope.require("read")
        if scope.restricted:
            endpoints = self._store.endpoints.load(endpoint_ids, with_target=False).values()
            visible = [
                one.id
                for one in endpoints
                if self._tenant in (None, one.tenant) and scope.sees(one)
            ]
        cap = max(_SMALLEST_CAP, LIVE_CAP // max(1, len(visible)) // 100 * 100)
        found = backlogs.of_endpoints(visible, self._store.clock.now(), cap)
        return dict.fromkeys(endpoint_ids, Backlog()) | found

    def unwell_endpoints(self, limit: int) -> list[EndpointName]:
        """Endpoints that get nothing come first, then failing or refusing ones, then paused."""
        self._require_overview()
        health, now = self._store.stats.health, self._store.clock.now()
        return health.worst(self._tenant, now, limit, shared=not self._scope.restricted)

    def stuck_keys(self, *, quick: bool = True) -> list[StuckKey]:
        """The key that has been stuck for longest comes first.

        A `quick` search, as a page needs it, ends after 5,000 keys that have events waiting.
        """
        self._require_overview()
        visible = self._scope.visible_deliveries()
        found = find_stuck_keys(self._store, self._tenant, quick=quick)
        return [one for one in found if one.endpoint_id in visible]

    def _require_overview(self) -> None:
        """An overview counts a tenant's internal events and handlers, which a portal hides."""
        self._scope.require("read", not_for_portal="read the overview")


def find_stuck_keys(store: Store, tenant: str | None, *, quick: bool) -> list[StuckKey]:
    heads = sorted(store.stats.health.stuck_heads(tenant, quick=quick), key=lambda row: row["_id"])
    endpoints = store.endpoints.load({row["endpoint"] for row in heads}, with_target=False)
    return [
        StuckKey(
            key=key_of(row["headOf"]),
            endpoint_id=endpoint.id,
            endpoint=endpoint.name,
            endpoint_tenant=endpoint.tenant,
            delivery_id=row["_id"],
            has_failed=row["status"] == Status.FAILED,
        )
        for row in heads
        if (endpoint := endpoints.get(row["endpoint"]))
    ]


def _from_sample(part: Backlog | EventCounts, sampled: dict[str, int]) -> dict[str, Any]:
    """Where a count stopped at its cap, the leader's last full count says more."""
    return {
        name.removeprefix("events_"): Count(sampled[name], "sampled")
        for name, count in named_counts(part).items()
        if count.accuracy == "at_least" and sampled.get(name, 0) > count.value
    }
