"""A customer's endpoints: the list, one endpoint's page, its secret and its tests."""

from functools import partial

from starlette.responses import Response

from outbox.manage.paging import every_item
from outbox.model.names import Status
from outbox.store.monitoring.backlog import Backlog, Count
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.failures import (
    MOST_EXAMINED_IN_A_LIST,
    awaiting_replay,
    awaiting_replay_at,
)
from outbox.web.dashboard.pages import replays
from outbox.web.dashboard.portal.event_types import subscriptions
from outbox.web.dashboard.portal.request import PortalRequest

_ENDPOINTS = 25
_DELIVERIES = 8


def show(request: PortalRequest) -> Response:
    admin = request.admin
    found = admin.endpoints.list(cursor=request.query("cursor"), limit=_ENDPOINTS)
    backlogs = admin.status.backlogs([endpoint.id for endpoint in found])
    return request.page(
        "endpoints",
        found=found,
        failures=awaiting_replay_at(admin, found, backlogs),
        retries={one.id: _retrying(request, one.name, backlogs[one.id]) for one in found},
        deliveries=admin.deliveries.list(limit=_DELIVERIES).items,
    )


def show_one(request: PortalRequest) -> Response:
    admin = request.admin
    endpoint = admin.endpoints.get(request.path("name"))
    backlog = admin.status.backlogs([endpoint.id])[endpoint.id]
    subscribed = subscriptions(admin, endpoint.name)
    keys, event_types = {one.key for one in subscribed}, every_item(admin.event_types.list)
    examples = [one.routing_key for one in event_types if one.example is not None]
    return request.page(
        "endpoint",
        endpoint=endpoint,
        explanation=explain_endpoint(endpoint, request.now),
        failed=awaiting_replay(admin, backlog.failed, endpoint.name),
        retrying=_retrying(request, endpoint.name, backlog),
        deliveries=admin.deliveries.list(endpoint=endpoint.name, limit=_DELIVERIES).items,
        subscriptions=subscribed,
        examples=sorted(examples, key=lambda name: name not in keys),
    )


def send_test(request: PortalRequest) -> Response:
    name = request.path("name")
    request.admin.endpoints.send_test(name, event_type=request.form.get("event_type") or None)
    return request.redirect(request.links.to("endpoints", name), "sent_test")


def resend(request: PortalRequest) -> Response:
    """Send all that failed or wait for a retry, for a customer who has mended their server."""
    admin, name = request.admin, request.path("name")
    replay = partial(admin.deliveries.replay_matching, endpoint=name)
    # The failed ones are older, so they go first, and are in line before the endpoint opens.
    steps = (
        partial(replay, status=Status.FAILED, until=replays.time_of_question(request)),
        partial(replay, status=Status.PENDING),
    )
    note = replays.in_time("replayed", *steps)
    if admin.endpoints.get(name).held:
        admin.endpoints.resume(name)
    return request.redirect(request.links.to("endpoints", name), *note)


def _retrying(request: PortalRequest, name: str, backlog: Backlog) -> Count:
    """The backlog counts events that are merely scheduled too. Leave those out, if they are few."""
    if not backlog.scheduled or backlog.total.value > MOST_EXAMINED_IN_A_LIST:
        return backlog.scheduled
    waiting = every_item(request.admin.deliveries.list, status=Status.PENDING, endpoint=name)
    return Count(
        sum(one.attempts > 0 and one.due_at > request.now for one in waiting if one.due_at)
    )
