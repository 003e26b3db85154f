"""A customer's endpoints: the list, one endpoint's page, its secret and its tests."""

from starlette.responses import Response

from outbox.manage.paging import MAX_LIMIT
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.failures import awaiting_replay, awaiting_replay_at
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
    keys, event_types = subscriptions(request), admin.event_types.list(limit=MAX_LIMIT)
    examples = [one.routing_key for one in event_types if one.example is not None]
    return request.page(
        "endpoint",
        endpoint=endpoint,
        explanation=explain_endpoint(endpoint, request.now),
        failed=awaiting_replay(admin, backlog.failed, endpoint.name),
        deliveries=admin.deliveries.list(endpoint=endpoint.name, limit=_DELIVERIES).items,
        keys=keys,
        descriptions={one.routing_key: one.description for one in event_types},
        examples=sorted(examples, key=lambda name: name not in keys),
    )


def subscriptions(request: PortalRequest) -> list[str]:
    """Return the event types and patterns that the endpoint in the path receives."""
    name = request.path("name")
    found = request.admin.bindings.list(source=DEFAULT_EXCHANGE, endpoint=name, limit=MAX_LIMIT)
    return [binding.key for binding in found]


def send_test(request: PortalRequest) -> Response:
    name = request.path("name")
    request.admin.endpoints.send_test(name, event_type=request.form.get("event_type") or None)
    return request.redirect(request.links.to("endpoints", name), "sent_test")


def reveal_secret(request: PortalRequest) -> Response:
    """Reading the secret takes a post, so that no URL leads to it and no refresh repeats it."""
    endpoints, name = request.admin.endpoints, request.path("name")
    secret, endpoint = endpoints.secret(name), endpoints.get(name)
    return request.page("secret", endpoint=endpoint, secret=secret, overlap=None, revealed=True)
