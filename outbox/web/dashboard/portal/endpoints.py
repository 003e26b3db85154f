"""A customer's endpoints: the list, one endpoint's page, its secret and its tests."""

from starlette.responses import Response

from outbox.manage.paging import every_item
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.failures import awaiting_replay, awaiting_replay_at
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
        deliveries=admin.deliveries.list(endpoint=endpoint.name, limit=_DELIVERIES).items,
        subscriptions=subscribed,
        examples=sorted(examples, key=lambda name: name not in keys),
    )


def send_test(request: PortalRequest) -> Response:
    name = request.path("name")
    request.admin.endpoints.send_test(name, event_type=request.form.get("event_type") or None)
    return request.redirect(request.links.to("endpoints", name), "sent_test")
