"""Adding and changing a webhook. A secret is in the answer to the post that made it, only."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from outbox.endpoints.options import OPTIONS
from outbox.endpoints.webhook.spec import METHODS
from outbox.errors import Conflict, InvalidInput, NotFound
from outbox.manage.endpoints import DEFAULT_OVERLAP
from outbox.manage.views import EndpointInfo
from outbox.model.endpoint import DEFAULT_MAX_CONCURRENCY, Kind
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT
from outbox.web.dashboard.forms import read_headers, read_lines, read_number
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.endpoints import back_to_endpoint, named


def show_new(visit: PageRequest) -> Response:
    values = {
        "owner": visit.query("owner") or DEFAULT_TENANT,
        "keys": visit.query("key") or "",
        "source": visit.query("source") or DEFAULT_EXCHANGE,
        "max_concurrency": DEFAULT_MAX_CONCURRENCY,
    }
    return _form(visit, None, values)


def add(visit: PageRequest) -> Response:
    admin, form = visit.admin, visit.form
    try:
        if visit.spans_tenants:
            admin = admin.for_tenant(form.get("owner", "").strip())
        endpoint = admin.endpoints.add(
            form.get("name", "").strip(),
            form.get("url", "").strip(),
            secret=form.get("secret", "").strip() or None,
            signing=form.get("signing") or None,
            keys=read_lines(form.get("keys", "")),
            source=form.get("source", "").strip() or DEFAULT_EXCHANGE,
            **_options(form),
        )
    except (Conflict, InvalidInput, NotFound) as error:
        return _form(visit, None, form, str(error))
    secret = admin.endpoints.secret(endpoint.name)
    return visit.offline_page("secret", endpoint=endpoint, secret=secret, overlap=None)


def show_edit(visit: PageRequest) -> Response:
    endpoint = _webhook(visit)
    target = endpoint.target
    values = {
        "url": target["url"],
        "method": target["method"],
        "headers": "\n".join(f"{name}: {value}" for name, value in target["headers"].items()),
        **{one.name: getattr(endpoint, one.name) or "" for one in OPTIONS},
    }
    return _form(visit, endpoint, values)


def edit(visit: PageRequest) -> Response:
    (admin, name), endpoint, form = named(visit), _webhook(visit), visit.form
    try:
        admin.endpoints.update(name, url=form.get("url", "").strip(), **_options(form))
    except InvalidInput as error:
        return _form(visit, endpoint, form, str(error))
    return back_to_endpoint(visit, "saved")


def rotate(visit: PageRequest) -> Response:
    (admin, name), endpoint = named(visit), _webhook(visit)
    # Reloading the page that shows the secret posts again, which must not replace that secret.
    if visit.form.get("revision") != str(endpoint.revision):
        raise Conflict(
            "the endpoint has changed since that page was shown, perhaps by this very rotation: "
            "to get a new secret, open the endpoint and rotate again"
        )
    overlap = visit.form.get("overlap", "").strip() or DEFAULT_OVERLAP
    secret = admin.endpoints.rotate_secret(name, overlap=overlap)
    return visit.offline_page("secret", endpoint=endpoint, secret=secret, overlap=overlap)


def _webhook(visit: PageRequest) -> EndpointInfo:
    admin, name = named(visit)
    endpoint = admin.endpoints.get(name)
    if endpoint.kind is not Kind.WEBHOOK:
        raise Conflict(f"{name!r} is of kind {endpoint.kind}: only a webhook is changed here")
    return endpoint


def _options(form: Mapping[str, str]) -> dict[str, Any]:
    given = {
        "method": form.get("method") or "POST",
        "headers": read_headers(form.get("headers", "")),
    }
    for one in OPTIONS:
        value: Any = one.name in form
        if one.type is not bool:
            value = read_number(f"the {one.label.lower()}", form.get(one.name, ""), one.type)
        given[one.name] = one.default if value is None else value
    return given


def _form(
    visit: PageRequest,
    endpoint: EndpointInfo | None,
    values: Mapping[str, object],
    problem: str | None = None,
) -> Response:
    return visit.page(
        "endpoint_form",
        http_status=400 if problem else 200,
        endpoint=endpoint,
        values=values,
        methods=METHODS,
        options=OPTIONS,
        problem=problem,
    )
