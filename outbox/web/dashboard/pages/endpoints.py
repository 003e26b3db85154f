"""The list of endpoints, one endpoint's page, and the buttons on it."""

from contextlib import suppress

from starlette.responses import Response

from outbox.errors import InvalidInput
from outbox.manage import Admin
from outbox.manage.endpoint_views import facts
from outbox.manage.paging import every_item
from outbox.manage.views import EndpointInfo
from outbox.model.fields import read_time
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, EVERY_TENANT, check_name
from outbox.model.topology import check_binding_key
from outbox.web.dashboard.explain import explain_endpoint
from outbox.web.dashboard.failures import awaiting_replay, awaiting_replay_at
from outbox.web.dashboard.forms import noting, read_keys, read_revision
from outbox.web.dashboard.histories import may_control
from outbox.web.dashboard.page_request import PageRequest

_ENDPOINTS = 25
_DELIVERIES = 10
_TABS = {"": "All", "unwell": "Unwell", "paused": "Paused", "disabled": "Disabled"}


def show(request: PageRequest) -> Response:
    admin = request.admin
    filters = {name: request.trimmed(name) or "" for name in ("health", "name")}
    found = admin.endpoints.list(
        health=filters["health"] or None,
        search=filters["name"] or None,
        cursor=request.query("cursor"),
        limit=_ENDPOINTS,
    )
    backlogs = admin.status.backlogs([endpoint.id for endpoint in found])
    return request.page(
        "endpoints",
        found=found,
        filters=filters,
        tabs=_TABS,
        backlogs=backlogs,
        failed=awaiting_replay_at(admin, found, backlogs),
    )


def show_one(request: PageRequest, errors: dict[str, str] | None = None) -> Response:
    """`errors` are those of the bind form, by field."""
    admin, name = admin_and_name(request)
    endpoint = admin.endpoints.get(name)
    backlog = admin.status.backlogs([endpoint.id])[endpoint.id]
    return request.form_page(
        "endpoint",
        errors or {},
        {"source": DEFAULT_EXCHANGE},
        endpoint=endpoint,
        explanation=explain_endpoint(endpoint, request.now),
        facts=facts(endpoint),
        may_control=may_control(request, endpoint),
        backlog=backlog,
        failed=awaiting_replay(admin, backlog.failed, name),
        bindings=admin.bindings.list(endpoint=name, cursor=request.query("cursor")),
        deliveries=admin.deliveries.list(endpoint=name, limit=_DELIVERIES).items,
    )


def pause(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    admin.endpoints.pause(name)
    return back_to_endpoint(request, "paused")


def resume(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    admin.endpoints.resume(name)
    return back_to_endpoint(request, "resumed")


def send_test(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    event_id = admin.endpoints.send_test(name).event_id
    tenant = DEFAULT_TENANT if admin.tenant == EVERY_TENANT else admin.tenant
    event = admin.for_tenant(tenant).events.get(event_id)
    chosen = tenant if request.links.tenant else None
    return request.redirect(request.links.to("events", event.ref, tenant=chosen), "tested")


def backfill(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    since, until = (read_time(one, request.form.get(one)) for one in ("since", "until"))
    admin.endpoints.backfill(name, since=since, until=until)
    return back_to_endpoint(request, "backfilling")


def bind(request: PageRequest) -> Response:
    (admin, name), errors = admin_and_name(request), dict[str, str]()
    source = request.form.get("source", "").strip() or DEFAULT_EXCHANGE
    with noting(errors, "source"):
        admin.exchanges.get(check_name("the exchange", source))
    with noting(errors, "key"):
        keys = [check_binding_key(key) for key in read_keys(request.form.get("key", ""))]
        for key in () if errors else keys:
            admin.bindings.add(source, key, endpoint=name)
    return show_one(request, errors) if errors else back_to_endpoint(request, "bound")


def unbind(request: PageRequest) -> Response:
    (admin, name), form = admin_and_name(request), request.form
    admin.bindings.remove(form.get("source", ""), form.get("key", ""), endpoint=name)
    return back_to_endpoint(request, "unbound")


def delete(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    admin.endpoints.delete(name, revision=read_revision(request.form))
    return request.redirect(request.links.to("endpoints"), "deleted")


def admin_and_name(request: PageRequest) -> tuple[Admin, str]:
    """Return the visitor's rights in the tenant of the path, and the endpoint's name."""
    owner = request.http.path_params.get("owner", request.admin.tenant)
    return request.admin.for_tenant(owner), request.path("name")


def back_to_endpoint(request: PageRequest, note: str) -> Response:
    admin, name = admin_and_name(request)
    return request.redirect(request.back(request.endpoint_url(admin.tenant, name)), note)


def with_name(admin: Admin, name: str) -> list[EndpointInfo]:
    """Find the endpoints with exactly this name, of which each tenant may have one."""
    with suppress(InvalidInput):  # No endpoint can have such a name.
        found = every_item(admin.endpoints.list, search=check_name("the endpoint", name))
        return [endpoint for endpoint in found if endpoint.name == name]
    return []
