"""The first page, which shows whether anything is wrong, and where."""

from collections.abc import Iterator
from contextlib import suppress

from starlette.responses import Response

from outbox.errors import InvalidInput, NotFound
from outbox.manage.views import EndpointInfo
from outbox.model.names import Status
from outbox.ops.health import troubles
from outbox.ops.health.endpoints import stuck
from outbox.web.dashboard.charts import charts
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.workloads import Workload

PERIODS = {"1h": 60, "6h": 360, "24h": 1440, "48h": 2880}

_ROWS = 4
_FAILURES_SORTED = 100  # The listing goes by when the events came, not by when they failed.


def show(request: PageRequest) -> Response:
    admin, period = request.admin, request.query("period") or "1h"
    if period not in PERIODS:
        raise InvalidInput(f"the period must be one of {', '.join(PERIODS)}")
    # This listing comes first, since it also creates the indexes that the counts rely on.
    failures = admin.deliveries.list(status=Status.FAILED, limit=_FAILURES_SORTED).items
    latest = sorted(failures, key=lambda one: one.finished_at or one.created_at, reverse=True)
    found = admin.status.overview(minutes=PERIODS[period])
    cluster, stuck_keys = found.cluster, admin.status.stuck_keys()
    findings = troubles(request.store, request.settings, cluster) if cluster else []
    return request.page(
        "overview",
        period=period,
        periods=PERIODS,
        delivered=sum(point.succeeded for point in found.series),
        failed_attempts=sum(point.failed for point in found.series),
        events=found.events,
        backlog=found.deliveries,
        awaiting_replay=Workload(admin, found.deliveries).awaiting_replay,
        health=found.endpoints,
        charts=charts(found.series),
        unwell=list(_unwell(request)),
        failures=latest[:_ROWS],
        cluster=cluster,
        findings=[*findings, *stuck(stuck_keys)],
        stuck_keys=stuck_keys[:_ROWS],
    )


def _unwell(request: PageRequest) -> Iterator[EndpointInfo]:
    for owner, name in request.admin.status.unwell_endpoints(_ROWS):
        with suppress(NotFound):  # The endpoint was deleted meanwhile.
            yield request.admin.for_tenant(owner).endpoints.get(name)
