"""The list of endpoints, one endpoint's page, and the buttons on it."""

from starlette.responses import Response

from outbox.manage import Admin
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, EVERY_TENANT
from outbox.ops.status import endpoint_backlogs
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.stories import may_control

_ENDPOINTS = 25
_DELIVERIES = 10


def show(visit: PageRequest) -> Response:
    found = visit.admin.endpoints.list(cursor=visit.query("cursor"), limit=_ENDPOINTS)
    backlogs = endpoint_backlogs(visit.store, [endpoint.id for endpoint in found])
    return visit.page("endpoints", found=found, backlogs=backlogs)


def show_one(visit: PageRequest) -> Response:
    admin, name = named(visit)
    endpoint = admin.endpoints.get(name)
    return visit.page(
        "endpoint",
        endpoint=endpoint,
        explanation=explain_endpoint(endpoint, visit.now),
        may_control=may_control(visit, endpoint),
        backlog=endpoint_backlogs(visit.store, [endpoint.id])[endpoint.id],
        bindings=admin.bindings.list(endpoint=name, cursor=visit.query("cursor")),
        deliveries=admin.deliveries.list(endpoint=name, limit=_DELIVERIES).items,
    )


def pause(visit: PageRequest) -> Response:
    admin, name = named(visit)
    admin.endpoints.pause(name)
    return back_to_endpoint(visit, "paused")


def resume(visit: PageRequest) -> Response:
    admin, name = named(visit)
    admin.endpoints.resume(name)
    return back_to_endpoint(visit, "resumed")


def send_test(visit: PageRequest) -> Response:
    admin, name = named(visit)
    event_id = admin.endpoints.send_test(name).event_id
    tenant = DEFAULT_TENANT if admin.tenant == EVERY_TENANT else admin.tenant
    event = admin.for_tenant(tenant).events.get(event_id)
    chosen = tenant if visit.links.tenant else None
    return visit.redirect(visit.links.to("events", event.ref, tenant=chosen), "tested")


def bind(visit: PageRequest) -> Response:
    admin, name = named(visit)
    source = visit.form.get("source", "").strip() or DEFAULT_EXCHANGE
    admin.bindings.add(source, visit.form.get("key", "").strip(), endpoint=name)
    return back_to_endpoint(visit, "bound")


def unbind(visit: PageRequest) -> Response:
    admin, name = named(visit)
    admin.bindings.remove(visit.form.get("source", ""), visit.form.get("key", ""), endpoint=name)
    return back_to_endpoint(visit, "unbound")


def delete(visit: PageRequest) -> Response:
    admin, name = named(visit)
    admin.endpoints.delete(name)
    return visit.redirect(visit.links.to("endpoints"), "deleted")


def named(visit: PageRequest) -> tuple[Admin, str]:
    """The endpoint in the path, with the visitor's rights in its tenant."""
    return visit.admin.for_tenant(visit.path("owner")), visit.path("name")


def back_to_endpoint(visit: PageRequest, note: str) -> Response:
    own_page = visit.links.to("endpoints", visit.path("owner"), visit.path("name"))
    return visit.redirect(visit.back(own_page), note)
