"""The list of endpoints, one endpoint's page, and the buttons on it."""

from contextlib import suppress
from typing import Any

from starlette.responses import Response

from outbox.errors import InvalidInput
from outbox.manage import Admin
from outbox.manage.endpoint_views import facts
from outbox.manage.paging import every_item
from outbox.manage.views import EndpointInfo
from outbox.model.fields import read_time
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, EVERY_TENANT, check_name
from outbox.model.topology import check_binding_key
from outbox.web.dashboard.endpoint_form import split_patterns
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.histories import may_control
from outbox.web.dashboard.notes import Note
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.workloads import MOST_EXAMINED_IN_A_LIST, Workload

_ENDPOINTS = 25
LATEST_DELIVERIES = 8
_TABS = {"": "All", "unwell": "Unwell", "paused": "Paused", "disabled": "Disabled"}


def show(request: PageRequest) -> Response:
    health, name = request.trimmed("health"), request.trimmed("name")
    return request.page(
        "endpoints",
        filters=request.filters("health", "name"),
        tabs=_TABS,
        **listed(request, health, name),
    )


def listed(
    request: PageRequest, health: str | None = None, name: str | None = None
) -> dict[str, Any]:
    """What the dashboard and the portal both show in a list of endpoints."""
    admin, cursor = request.admin, request.query("cursor")
    found = admin.endpoints.list(health=health, search=name, cursor=cursor, limit=_ENDPOINTS)
    backlogs = admin.status.backlogs([endpoint.id for endpoint in found])
    workloads = {
        one.id: Workload(
            admin.for_tenant(one.tenant), backlogs[one.id], one.name, MOST_EXAMINED_IN_A_LIST
        )
        for one in found
    }
    return {"found": found, "workloads": workloads}


def show_one(request: PageRequest) -> Response:
    admin = request.owner
    endpoint = admin.endpoints.get(request.name)
    return request.page(
        "endpoint",
        {"source": DEFAULT_EXCHANGE},
        facts=facts(endpoint),
        may_control=may_control(request, endpoint),
        bindings=admin.bindings.list(endpoint=endpoint.name, cursor=request.query("cursor")),
        **activity(request, endpoint),
    )


def activity(request: PageRequest, endpoint: EndpointInfo) -> dict[str, Any]:
    """What the dashboard and the portal both show on an endpoint's page."""
    admin = request.owner
    return {
        "endpoint": endpoint,
        "explanation": explain_endpoint(endpoint, request.now),
        "workload": Workload(
            admin, admin.status.backlogs([endpoint.id])[endpoint.id], endpoint.name
        ),
        "deliveries": admin.deliveries.list(endpoint=endpoint.name, limit=LATEST_DELIVERIES).items,
    }


def pause(request: PageRequest) -> Response:
    request.owner.endpoints.pause(request.name)
    text = "The endpoint is paused. Its deliveries are held until you resume it."
    return back_to_endpoint(request, Note(text, only_while="paused"))


def resume(request: PageRequest) -> Response:
    request.owner.endpoints.resume(request.name)
    text = "The endpoint is resumed. Its held deliveries follow at its own pace."
    return back_to_endpoint(request, Note(text, only_while="active"))


def send_test(request: PageRequest) -> Response:
    admin = request.owner
    event_id = admin.endpoints.send_test(request.name).event_id
    tenant = DEFAULT_TENANT if admin.tenant == EVERY_TENANT else admin.tenant
    event = admin.for_tenant(tenant).events.get(event_id)
    url = request.links.to("events", event.ref, tenant=tenant if request.links.tenant else None)
    return request.done("The test event is published. This is its page.", url)


def backfill(request: PageRequest) -> Response:
    since, until = (read_time(one, request.form.get(one)) for one in ("since", "until"))
    request.owner.endpoints.backfill(request.name, since=since, until=until)
    return back_to_endpoint(request, "The backfill has begun. This page shows its progress.")


def bind(request: PageRequest) -> Response:
    admin, source = request.owner, request.typed("source") or DEFAULT_EXCHANGE
    with request.noting("source"):
        admin.exchanges.get(check_name("the exchange", source))
    with request.noting("key"):
        keys = [check_binding_key(key) for key in split_patterns(request.typed("key"))]
        for key in () if request.errors else keys:
            admin.bindings.add(source, key, endpoint=request.name)
    note = "The binding is added. It routes the events that are published from now on."
    return show_one(request) if request.errors else back_to_endpoint(request, note)


def unbind(request: PageRequest) -> Response:
    source, key = request.form.get("source", ""), request.form.get("key", "")
    request.owner.bindings.remove(source, key, endpoint=request.name)
    return back_to_endpoint(request, "The binding is removed.")


def delete(request: PageRequest) -> Response:
    request.owner.endpoints.delete(request.name, revision=request.revision_shown)
    return request.done("The endpoint is deleted.", request.links.to("endpoints"))


def back_to_endpoint(request: PageRequest, note: Note | str) -> Response:
    return request.done(note, request.endpoint_url(request.owner.tenant, request.name))


def with_name(admin: Admin, name: str) -> list[EndpointInfo]:
    """Find the endpoints with exactly this name, of which each tenant may have one."""
    with suppress(InvalidInput):  # No endpoint can have such a name.
        found = every_item(admin.endpoints.list, search=check_name("the endpoint", name))
        return [endpoint for endpoint in found if endpoint.name == name]
    return []
