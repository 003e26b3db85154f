"""Every route and page, with each kind of token. A route that no table lists fails the test."""

from urllib.parse import urlsplit

import pytest
from bs4 import BeautifulSoup
from fastapi.routing import iter_route_contexts

from outbox.web import create_app
from tests.dashboard.visitor import fields_of
from tests.manage.helpers import URL
from tests.web.rights import ADMINISTRATOR, INVALID, MANAGE, PORTALS, PUBLISH, READ, Tenant
from tests.web.server import ADMIN_TOKEN, problem

TO_QUEUE = {
    "headers": {"x-wq-rkey": "#", "x-wq-queue": "theirs", "x-wq-link": f'<{URL}>; rel="wq"'}
}
NEW_QUEUE, TOKEN, WAITING = {"name": "new"}, {"id": "token"}, {"id": "waiting"}
TASK_NAME = {"ids": {"name": "task_name"}}
TASK, ENDED_TASK = {"ids": {"id": "task"}}, {"ids": {"id": "ended_task"}}
SOURCE = {"name": "a", "provider": "stripe", "secret": "whsec_a"}
EVENT = {"routingKey": "k", "eventId": "new"}

# Who may, the status that they get, what the audit log then says, and the request's options.
PULL = {"ids": {"name": "pull"}}
API = {
    "POST /api/v1/events": (PUBLISH, 202, None, {"json": EVENT}),
    "POST /api/v1/event-batches": (PUBLISH, 202, None, {"json": {"events": [EVENT]}}),
    "GET /api/v1/events": (READ, 200, None, {}),
    "GET /api/v1/events/{eventId}": (READ, 200, None, {}),
    "DELETE /api/v1/events/{eventId}/payload": (ADMINISTRATOR, 204, "event.payload_erased", {}),
    "GET /api/v1/event-documents/{ref}": (READ, 200, None, {}),
    "POST /api/v1/event-replays/{eventId}": (MANAGE, 200, "event.replayed", {}),
    "POST /api/v1/event-replays": (MANAGE - PORTALS, 200, "events.replayed", {"json": {}}),
    "POST /api/v1/event-discards/{eventId}": (ADMINISTRATOR, 204, "event.discarded", {}),
    "DELETE /api/v1/event-documents/{ref}": (ADMINISTRATOR, 204, "event.discarded", {}),
    "POST /api/v1/event-discards": (ADMINISTRATOR, 200, "events.discarded", {"json": {}}),
    "GET /api/v1/deliveries": (READ, 200, None, {}),
    "GET /api/v1/deliveries/{id}": (READ, 200, None, {}),
    "GET /api/v1/deliveries/{id}/attempts": (READ, 200, None, {}),
    "POST /api/v1/deliveries/{id}/replay": (MANAGE, 200, "delivery.replayed", {}),
    "POST /api/v1/deliveries/{id}/cancel": (MANAGE, 200, "delivery.cancelled", {"ids": WAITING}),
    "POST /api/v1/delivery-replays": (MANAGE, 200, "deliveries.replayed", {"json": {}}),
    "GET /api/v1/tasks": (ADMINISTRATOR, 200, None, {}),
    "GET /api/v1/tasks/{id}": (ADMINISTRATOR, 200, None, TASK),
    "POST /api/v1/tasks/{id}/cancel": (ADMINISTRATOR, 200, "task.cancelled", TASK),
    "POST /api/v1/tasks/{id}/retry": (ADMINISTRATOR, 200, "task.retried", ENDED_TASK),
    "POST /api/v1/task-names/{name}/pause": (ADMINISTRATOR, 204, "endpoint.paused", TASK_NAME),
    "POST /api/v1/task-names/{name}/resume": (ADMINISTRATOR, 204, "endpoint.resumed", TASK_NAME),
    "POST /api/v1/endpoints": (
        MANAGE,
        201,
        "endpoint.created",
        {"json": {"name": "a", "url": URL}},
    ),
    "GET /api/v1/endpoints": (READ, 200, None, {}),
    "GET /api/v1/endpoints/{name}": (READ, 200, None, {}),
    "PATCH /api/v1/endpoints/{name}": (MANAGE, 200, "endpoint.updated", {"json": {"url": URL}}),
    "DELETE /api/v1/endpoints/{name}": (MANAGE, 204, "endpoint.deleted", {}),
    "POST /api/v1/endpoints/{name}/pause": (MANAGE, 200, "endpoint.paused", {}),
    "POST /api/v1/endpoints/{name}/resume": (MANAGE, 200, "endpoint.resumed", {}),
    "GET /api/v1/endpoints/{name}/secret": (MANAGE, 200, "endpoint.secret_read", {}),
    "POST /api/v1/endpoints/{name}/rotate-secret": (MANAGE, 200, "endpoint.secret_rotated", {}),
    "POST /api/v1/endpoints/{name}/test": (
        MANAGE,
        202,
        "endpoint.tested",
        {"json": {"eventType": "k"}},
    ),
    "POST /api/v1/endpoints/{name}/backfill": (MANAGE, 202, "endpoint.backfilled", {"json": {}}),
    "POST /api/v1/endpoints/{name}/preview": (MANAGE, 200, None, {"json": {"eventId": "theirs"}}),
    **{
        f"POST /api/v1/endpoints/{{name}}/{route}": (MANAGE, 200, None, PULL | {"json": body})
        for route, body in (("receive", {}), ("ack", {"receipts": []}), ("nack", {"receipts": []}))
    },
    "POST /api/v1/exchanges": (MANAGE - PORTALS, 201, "exchange.created", {"json": {"name": "a"}}),
    "GET /api/v1/exchanges": (READ - PORTALS, 200, None, {}),
    "GET /api/v1/exchanges/{name}": (READ - PORTALS, 200, None, {}),
    "DELETE /api/v1/exchanges/{name}": (MANAGE - PORTALS, 204, "exchange.deleted", {}),
    "POST /api/v1/bindings": (
        MANAGE,
        201,
        "binding.created",
        {"json": {"key": "#", "endpoint": "theirs"}},
    ),
    "GET /api/v1/bindings": (READ, 200, None, {}),
    "DELETE /api/v1/bindings": (
        MANAGE,
        204,
        "binding.deleted",
        {"params": {"key": "k", "endpoint": "theirs"}},
    ),
    "GET /api/v1/event-types": (READ, 200, None, {}),
    "GET /api/v1/event-types/{routingKey}": (READ, 200, None, {"ids": {"routingKey": "type"}}),
    "PUT /api/v1/event-types/{routingKey}": (
        ADMINISTRATOR,
        200,
        "event_type.created",
        {"json": {}},
    ),
    "DELETE /api/v1/event-types/{routingKey}": (
        ADMINISTRATOR,
        204,
        "event_type.deleted",
        {"ids": {"routingKey": "type"}},
    ),
    "POST /api/v1/sources": (ADMINISTRATOR, 201, "source.created", {"json": SOURCE}),
    "GET /api/v1/sources": (ADMINISTRATOR, 200, None, {}),
    "GET /api/v1/sources/{name}": (ADMINISTRATOR, 200, None, {}),
    "PATCH /api/v1/sources/{name}": (ADMINISTRATOR, 200, "source.updated", {"json": {}}),
    "DELETE /api/v1/sources/{name}": (ADMINISTRATOR, 204, "source.deleted", {}),
    "POST /api/v1/sources/{name}/rotate-secret": (
        ADMINISTRATOR,
        200,
        "source.secret_rotated",
        {"json": {"secret": "whsec_b"}},
    ),
    "POST /api/v1/tokens": (ADMINISTRATOR, 201, "token.created", {}),
    "GET /api/v1/tokens": (ADMINISTRATOR, 200, None, {}),
    "DELETE /api/v1/tokens/{id}": (ADMINISTRATOR, 204, "token.revoked", {"ids": TOKEN}),
    "POST /api/v1/portal-links": (ADMINISTRATOR, 201, "portal_link.created", {}),
    "GET /api/v1/tenants": (ADMINISTRATOR | {"support"}, 200, None, {}),
    "DELETE /api/v1/tenants/{name}": (ADMINISTRATOR, 204, "tenant.erased", {}),
    "GET /api/v1/tenants/{name}/limits": (READ, 200, None, {}),
    "PUT /api/v1/tenants/{name}/limits": (ADMINISTRATOR, 200, "tenant.limits_set", {"json": {}}),
    "GET /api/v1/tenants/{name}/export": (ADMINISTRATOR, 200, "tenant.exported", {}),
    "GET /api/v1/audit-log": (ADMINISTRATOR, 200, None, {}),
    "POST /exchange/{name}": (PUBLISH, 202, None, TO_QUEUE),
    "POST /exchange/{name}/publish": (PUBLISH, 202, None, TO_QUEUE),
    "DELETE /exchange/{name}": (MANAGE - PORTALS, 204, "exchange.deleted", {}),
    "POST /queue/{name}": (MANAGE - PORTALS, 201, "queue.created", {"ids": NEW_QUEUE}),
    "DELETE /queue/{name}": (MANAGE - PORTALS, 204, "queue.deleted", {}),
    "POST /exchange/{name}/bind": (MANAGE - PORTALS, 201, "binding.created", TO_QUEUE),
    "DELETE /exchange/{name}/bind": (MANAGE - PORTALS, 204, "binding.deleted", TO_QUEUE),
    "GET /metrics": (ADMINISTRATOR, 200, None, {}),
}

_UI, _PORTAL = "/ui/endpoints/{owner}/{name}", "/portal/{tenant}/endpoints/{name}"
_SOURCE = "/ui/sources/{owner}/{name}"
FAILED = {"query": {"status": "FAILED"}}
SEEN_FAILED = {"status": "FAILED", "attempts": "1"}
SEEN_WAITING = {"status": "PENDING", "ids": WAITING}

# Who may, what the audit log then says, and the fields that differ from those on the form.
# Besides, the dashboard admits no portal's token, and the portal no other.
PAGES = {
    **{
        f"GET {path}": (READ, None, {})
        for path in (
            *("/", "/ui", "/ui/events", "/ui/events/{ref}", "/ui/events/{ref}/payload"),
            *("/ui/deliveries", "/ui/deliveries/{id}", "/ui/endpoints", _UI),
            *("/portal/{tenant}", "/portal/{tenant}/", "/portal/{tenant}/endpoints", _PORTAL),
            *(
                "/portal/{tenant}/event-types",
                "/portal/{tenant}/guide",
                "/portal/{tenant}/events/{ref}/payload",
            ),
            *("/portal/{tenant}/deliveries", "/portal/{tenant}/deliveries/{id}"),
        )
    },
    "GET /ui/search": (READ, None, {"query": {"q": "theirs"}}),
    "GET /ui/tenants": (ADMINISTRATOR | {"support"}, None, {}),
    "GET /ui/tasks": (ADMINISTRATOR, None, {}),
    "GET /ui/tasks/{id}": (ADMINISTRATOR, None, TASK),
    "POST /ui/tasks/{id}/cancel": (ADMINISTRATOR, "task.cancelled", TASK),
    "POST /ui/tasks/{id}/retry": (ADMINISTRATOR, "task.retried", ENDED_TASK),
    "POST /ui/tasks/pause": (ADMINISTRATOR, "endpoint.paused", {"name": "t"}),
    "POST /ui/tasks/resume": (ADMINISTRATOR, "endpoint.resumed", {"name": "t"}),
    **{
        f"GET /ui/{page}": (ADMINISTRATOR, None, {})
        for page in ("audit-log", "tokens", "portal-links", "limits", "event-types", "discard")
    },
    "POST /ui/tokens": (ADMINISTRATOR, "token.created", {"scopes": "read"}),
    "POST /ui/tokens/{id}/revoke": (ADMINISTRATOR, "token.revoked", {"ids": TOKEN}),
    "POST /ui/portal-links": (ADMINISTRATOR, "portal_link.created", {}),
    "POST /ui/limits": (ADMINISTRATOR, "tenant.limits_set", {"max_endpoints": "5"}),
    "POST /ui/event-types": (ADMINISTRATOR, "event_type.created", {"key": "new"}),
    "POST /ui/event-types/delete": (ADMINISTRATOR, "event_type.deleted", {"key": "k"}),
    "POST /ui/discard": (ADMINISTRATOR, "events.discarded", {}),
    "POST /ui/events/{ref}/discard": (ADMINISTRATOR, "event.discarded", {}),
    "POST /ui/events/{ref}/erase": (ADMINISTRATOR, "event.payload_erased", {}),
    "GET /ui/sources": (ADMINISTRATOR, None, {}),
    f"GET {_SOURCE}": (ADMINISTRATOR, None, {}),
    "POST /ui/sources": (ADMINISTRATOR, "source.created", SOURCE | {"owner": "{tenant}"}),
    f"POST {_SOURCE}/edit": (ADMINISTRATOR, "source.updated", {"provider": "github"}),
    f"POST {_SOURCE}/rotate": (
        ADMINISTRATOR,
        "source.secret_rotated",
        {"secret": "b", "overlap": "0"},
    ),
    f"POST {_SOURCE}/delete": (ADMINISTRATOR, "source.deleted", {}),
    "GET /ui/replay": (READ, None, FAILED),
    "GET /ui/endpoints/new": (MANAGE, None, {}),
    f"GET {_UI}/edit": (MANAGE, None, {}),
    f"GET {_UI}/secret": (READ, None, {}),
    "POST /ui/events/replay": (MANAGE, "event.replayed", {"selected": "{ref}"}),
    "POST /ui/events/{ref}/replay": (MANAGE, "event.replayed", {}),
    "POST /ui/deliveries/replay": (MANAGE, "delivery.replayed", {"selected": "{id}"}),
    "POST /ui/deliveries/{id}/replay": (MANAGE, "delivery.replayed", SEEN_FAILED),
    "POST /ui/deliveries/{id}/cancel": (MANAGE, "delivery.cancelled", SEEN_WAITING),
    "POST /ui/replay": (MANAGE, "deliveries.replayed", FAILED),
    "POST /ui/endpoints/new": (MANAGE, "endpoint.created", {"name": "a", "url": URL}),
    f"POST {_UI}/edit": (MANAGE, "endpoint.updated", {"url": URL}),
    f"POST {_UI}/rotate": (MANAGE, "endpoint.secret_rotated", {}),
    f"POST {_UI}/pause": (MANAGE, "endpoint.paused", {}),
    f"POST {_UI}/resume": (MANAGE, "endpoint.resumed", {}),
    f"POST {_UI}/test": (MANAGE, "endpoint.tested", {}),
    f"POST {_UI}/backfill": (MANAGE, "endpoint.backfilled", {}),
    f"POST {_UI}/bind": (MANAGE, "binding.created", {"key": "#"}),
    f"POST {_UI}/unbind": (MANAGE, "binding.deleted", {}),
    f"POST {_UI}/delete": (MANAGE, "endpoint.deleted", {}),
    "GET /portal/{tenant}/replay": (READ, None, FAILED),
    "GET /portal/{tenant}/new-endpoint": (MANAGE, None, {}),
    f"GET {_PORTAL}/edit": (MANAGE, None, {}),
    f"GET {_PORTAL}/secret": (READ, None, {}),
    "POST /portal/{tenant}/new-endpoint": (MANAGE, "endpoint.created", {"url": URL, "keys": "k"}),
    f"POST {_PORTAL}/edit": (MANAGE, "endpoint.updated", {"url": URL}),
    f"POST {_PORTAL}/secret": (MANAGE, None, {}),
    f"POST {_PORTAL}/rotate": (MANAGE, "endpoint.secret_rotated", {}),
    f"POST {_PORTAL}/test": (MANAGE, "endpoint.tested", {}),
    f"POST {_PORTAL}/resend": (MANAGE, "deliveries.replayed", {}),
    f"POST {_PORTAL}/pause": (MANAGE, "endpoint.paused", {}),
    f"POST {_PORTAL}/resume": (MANAGE, "endpoint.resumed", {}),
    f"POST {_PORTAL}/delete": (MANAGE, "endpoint.deleted", {}),
    "POST /portal/{tenant}/deliveries/replay": (MANAGE, "delivery.replayed", {"selected": "{id}"}),
    "POST /portal/{tenant}/deliveries/{id}/replay": (MANAGE, "delivery.replayed", SEEN_FAILED),
    "POST /portal/{tenant}/deliveries/{id}/cancel": (MANAGE, "delivery.cancelled", SEEN_WAITING),
    "POST /portal/{tenant}/replay": (MANAGE, "deliveries.replayed", FAILED),
}
# These show nothing of any tenant: probes, documentation, files, signing in, and "not found".
OPEN = {
    *("GET /livez", "GET /healthz", "GET /api/v1/openapi.json", "GET /api/v1/docs"),
    *("GET /ui/static/{name}", "GET /ui/sign-in", "POST /ui/sign-in", "POST /ui/sign-out"),
    *(
        "GET /portal",
        "GET /portal/",
        "GET /portal/{tenant}/enter",
        "GET /portal/-/theme.css",
        "GET /portal/-/{name}",
    ),
    "POST /sources/{tenant}/{name}",
    *("GET /ui/{rest}", "GET /portal/{tenant}/{rest}"),
}


def test_the_tables_list_every_route(settings):
    served = {
        f"{method} {route.path.replace(':path', '')}"
        for route in iter_route_contexts(create_app(settings, api_token=ADMIN_TOKEN).routes)
        for method in route.methods - {"HEAD"}
    }
    assert served == {*API, *PAGES, *OPEN}


@pytest.fixture
def tenant(admin, db, drain, receiver):
    return Tenant(admin, db, drain, receiver)


@pytest.mark.long
def test_every_route_of_the_api_with_each_kind_of_token(api, tenant):
    tenant.end_the_short_lived_tokens()
    clients = {kind: api.using(token) for kind, token in tenant.tokens.items()}

    def call(kind, route, **query):
        method, path = route.split()
        options = dict(API[route][3])
        ids = options.pop("ids", {"name": "tenant"} if "/tenants/" in path else {})
        options["params"] = options.get("params", {}) | query
        return clients[kind].request(method, tenant.fill(path, **ids), **options)

    for route, (allowed, _, _, _) in API.items():
        for kind in clients.keys() - allowed:
            answer = call(kind, route, tenant=tenant.name)
            assert answer.status_code == (401 if kind in INVALID else 403), (
                route,
                kind,
                answer.text,
            )
            assert (kind in INVALID) == (answer.headers.get("www-authenticate") == "Bearer")
        problem(call("stranger", route, tenant="*"), 403)
    assert tenant.restore() == {}

    for route, (allowed, status, action, _) in API.items():
        for kind in allowed:
            answer = call(kind, route, tenant=tenant.name)
            assert answer.status_code == status, (route, kind, answer.text)
            assert (tenant.secret in answer.text) == route.endswith("/secret")
            if action or not route.startswith("GET"):
                check_audit(tenant, kind, "api", action, route)
    assert tenant.restore() == {}

    # In its own tenant, a stranger finds nothing by these ids and changes nothing of this one's.
    for route in API:
        answer = call("stranger", route)
        assert answer.status_code != 200 or "theirs" not in answer.text, route
        assert answer.status_code < 500, route
    changed = [one for documents in tenant.restore().values() for one in documents]
    assert all("stranger" in str(one) for one in changed)


@pytest.mark.long
@pytest.mark.parametrize("site", ["dashboard", "portal"])
def test_every_page_and_form_with_each_kind_of_token(api, tenant, site):
    is_portal = site == "portal"
    pages = {route: row for route, row in PAGES.items() if (" /portal" in route) == is_portal}
    browsers = {kind: Browser(api, token, is_portal) for kind, token in tenant.tokens.items()}
    tenant.end_the_short_lived_tokens()

    def call(kind, route):
        method, path = route.split()
        fields = dict(pages[route][2])
        path = tenant.fill(path, **fields.pop("ids", {}))
        query = fields.pop("query", {}) | ({} if is_portal else {"tenant": tenant.name})
        fields = forms.get(path, {}) | {name: tenant.fill(text) for name, text in fields.items()}
        return browsers[kind].send(method, path, query, fields)

    forms = {}
    for route in pages:
        if route.startswith("GET"):
            forms |= forms_on(call("portal" if is_portal else "released", route))

    for route, (may, _, _) in pages.items():
        for kind in browsers.keys() - (may & PORTALS if is_portal else may - PORTALS):
            answer = call(kind, route)
            assert answer.status_code in (303, 403), (route, kind, answer.text)
            assert route.startswith("POST") or "sign-in" in answer.headers.get(
                "location", "sign-in"
            )
            assert "whsec_" not in answer.text
    assert tenant.restore() == {}

    for route, (may, action, _) in pages.items():
        for kind in may & PORTALS if is_portal else may - PORTALS:
            answer = call(kind, route)
            assert answer.status_code in (200, 303), (route, kind, answer.text)
            assert "sign-in" not in answer.headers.get("location", ""), (route, kind)
            assert tenant.secret not in answer.text
            if action:
                check_audit(tenant, kind, site, action, route)
    assert tenant.restore() == {}

    for route in OPEN:
        method, path = route.split()
        assert (
            "theirs"
            not in api.using(None).request(method, tenant.fill(path, rest="new", name="new")).text
        )


class Browser:
    """Signs in with a token if it can, and sends every form with its own valid CSRF token."""

    def __init__(self, api, token, is_portal):
        self._client = client = api.using(None)
        if is_portal:
            page = client.get("/portal", params={"token": token})
            if page.ok:
                page = client.get(f"{urlsplit(page.url).path.rstrip('/')}/new-endpoint")
        else:
            form = forms_on(client.get("/ui/sign-in"))["/ui/sign-in"]
            client.post("/ui/sign-in", data=form | {"token": token}, allow_redirects=False)
            page = client.get("/ui/events")
        self._csrf = next((form["csrf"] for form in forms_on(page).values()), "")

    def send(self, method, path, query, fields):
        data = fields | {"csrf": self._csrf} if method == "POST" else None
        return self._client.request(method, path, params=query, data=data, allow_redirects=False)


def forms_on(response):
    """Return the fields that each form on a page would post, by the path of its action."""
    forms = {}
    for form in BeautifulSoup(response.text, "html.parser").select("form[method=post]"):
        path = urlsplit(form.get("action", response.url)).path
        forms[path] = forms.get(path, {}) | fields_of(form)
    return forms


def check_audit(tenant, kind, interface, action, route):
    entries = [
        one for one in tenant.restore().get("outbox_audit", ()) if one["interface"] == interface
    ]
    assert (action in [one["action"] for one in entries]) if action else not entries, (
        route,
        entries,
    )
    token = tenant.tokens[kind]
    for entry in entries:
        assert entry["actor"] == (
            kind if kind == "administrator" else f"token:{token.split('_')[1]}"
        )
        assert not any(secret in str(entry) for secret in ("whsec_", "obx_", "http:", token))
