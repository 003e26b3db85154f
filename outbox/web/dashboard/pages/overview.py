"""The first page: is anything wrong, and where."""

from starlette.responses import Response

from outbox.errors import InvalidInput
from outbox.model.names import Status
from outbox.ops.status import overview
from outbox.web.dashboard.charts import charts
from outbox.web.dashboard.explain import explain_cluster
from outbox.web.dashboard.standing import endpoint_badge
from outbox.web.dashboard.visit import Visit

PERIODS = {"1h": 60, "6h": 360, "24h": 1440, "48h": 2880}

_ENDPOINTS_CHECKED = 500
_ROWS = 4
_WORST_FIRST = ("bad", "warn", "idle")


def show(visit: Visit) -> Response:
    admin, period = visit.admin, visit.query("period") or "1h"
    if period not in PERIODS:
        raise InvalidInput(f"the period must be one of {', '.join(PERIODS)}")
    # First, since it also creates the indexes that the counts rely on.
    endpoints = admin.endpoints.list(limit=_ENDPOINTS_CHECKED).items
    unwell = [one for tone in _WORST_FIRST for one in endpoints if endpoint_badge(one).tone == tone]
    tenant = None if visit.spans_tenants else admin.tenant
    found = overview(visit.store, visit.settings, tenant=tenant, minutes=PERIODS[period])
    cluster = found.cluster if visit.is_administrator else None
    return visit.page(
        "overview",
        period=period,
        periods=PERIODS,
        delivered=sum(point.succeeded for point in found.series),
        failed_attempts=sum(point.failed for point in found.series),
        events=found.events,
        backlog=found.deliveries,
        health=found.endpoints,
        charts=charts(found.series),
        unwell=unwell[:_ROWS],
        failures=admin.deliveries.list(status=Status.FAILED, limit=_ROWS).items,
        cluster=cluster,
        problem=explain_cluster(cluster) if cluster else None,
    )
