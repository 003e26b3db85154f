"""The list of endpoints, one endpoint's page, and the buttons on it."""

from starlette.responses import Response

from outbox.manage import Admin
from outbox.manage.endpoint_info import facts
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, EVERY_TENANT
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.histories import may_control
from outbox.web.dashboard.page_request import PageRequest

_ENDPOINTS = 25
_DELIVERIES = 10


def show(request: PageRequest) -> Response:
    found = request.admin.endpoints.list(cursor=request.query("cursor"), limit=_ENDPOINTS)
    backlogs = request.admin.status.backlogs([endpoint.id for endpoint in found])
    return request.page("endpoints", found=found, backlogs=backlogs)


def show_one(request: PageRequest) -> Response:
    admin, name = named(request)
    endpoint = admin.endpoints.get(name)
    return request.page(
        "endpoint",
        endpoint=endpoint,
        explanation=explain_endpoint(endpoint, request.now),
        facts=facts(endpoint),
        may_control=may_control(request, endpoint),
        backlog=request.admin.status.backlogs([endpoint.id])[endpoint.id],
        bindings=admin.bindings.list(endpoint=name, cursor=request.query("cursor")),
        deliveries=admin.deliveries.list(endpoint=name, limit=_DELIVERIES).items,
    )


def pause(request: PageRequest) -> Response:
    admin, name = named(request)
    admin.endpoints.pause(name)
    return back_to_endpoint(request, "paused")


def resume(request: PageRequest) -> Response:
    admin, name = named(request)
    admin.endpoints.resume(name)
    return back_to_endpoint(request, "resumed")


def send_test(request: PageRequest) -> Response:
    admin, name = named(request)
    event_id = admin.endpoints.send_test(name).event_id
    tenant = DEFAULT_TENANT if admin.tenant == EVERY_TENANT else admin.tenant
    event = admin.for_tenant(tenant).events.get(event_id)
    chosen = tenant if request.links.tenant else None
    return request.redirect(request.links.to("events", event.ref, tenant=chosen), "tested")


def bind(request: PageRequest) -> Response:
    admin, name = named(request)
    source = request.form.get("source", "").strip() or DEFAULT_EXCHANGE
    admin.bindings.add(source, request.form.get("key", "").strip(), endpoint=name)
    return back_to_endpoint(request, "bound")


def unbind(request: PageRequest) -> Response:
    admin, name = named(request)
    admin.bindings.remove(
        request.form.get("source", ""), request.form.get("key", ""), endpoint=name
    )
    return back_to_endpoint(request, "unbound")


def delete(request: PageRequest) -> Response:
    admin, name = named(request)
    admin.endpoints.delete(name)
    return request.redirect(request.links.to("endpoints"), "deleted")


def named(request: PageRequest) -> tuple[Admin, str]:
    """Return the visitor's rights in the tenant of the path, and the endpoint's name."""
    return request.admin.for_tenant(request.path("owner")), request.path("name")


def back_to_endpoint(request: PageRequest, note: str) -> Response:
    own_page = request.links.to("endpoints", request.path("owner"), request.path("name"))
    return request.redirect(request.back(own_page), note)
