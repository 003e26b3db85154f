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


def show_new(request: PageRequest) -> Response:
    values = {
        "owner": request.query("owner") or DEFAULT_TENANT,
        "keys": request.query("key") or "",
        "source": request.query("source") or DEFAULT_EXCHANGE,
        "max_concurrency": DEFAULT_MAX_CONCURRENCY,
    }
    return _form(request, None, values)


def add(request: PageRequest) -> Response:
    admin, form = request.admin, request.form
    try:
        if request.spans_tenants:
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
        return _form(request, None, form, str(error))
    secret = admin.endpoints.secret(endpoint.name)
    return request.offline_page("secret", endpoint=endpoint, secret=secret, overlap=None)


def show_edit(request: PageRequest) -> Response:
    endpoint = _webhook(request)
    target = endpoint.target
    values = {
        "url": target["url"],
        "method": target["method"],
        "headers": "\n".join(f"{name}: {value}" for name, value in target["headers"].items()),
        **{one.name: getattr(endpoint, one.name) or "" for one in OPTIONS},
    }
    return _form(request, endpoint, values)


def edit(request: PageRequest) -> Response:
    (admin, name), endpoint, form = named(request), _webhook(request), request.form
    try:
        admin.endpoints.update(name, url=form.get("url", "").strip(), **_options(form))
    except InvalidInput as error:
        return _form(request, endpoint, form, str(error))
    return back_to_endpoint(request, "saved")


def rotate(request: PageRequest) -> Response:
    (admin, name), endpoint = named(request), _webhook(request)
    # Reloading the page that shows the secret posts again, which must not replace that secret.
    if request.form.get("revision") != str(endpoint.revision):
        raise Conflict(
            "the endpoint has changed since that page was shown, perhaps by this very rotation: "
            "to get a new secret, open the endpoint and rotate again"
        )
    overlap = request.form.get("overlap", "").strip() or DEFAULT_OVERLAP
    secret = admin.endpoints.rotate_secret(name, overlap=overlap)
    return request.offline_page("secret", endpoint=endpoint, secret=secret, overlap=overlap)


def _webhook(request: PageRequest) -> EndpointInfo:
    admin, name = named(request)
    endpoint = admin.endpoints.get(name)
    if endpoint.kind is not Kind.WEBHOOK:
        raise Conflict(f"{name!r} is of kind {endpoint.kind}: only a webhook is changed here")
    return endpoint


def _options(form: Mapping[str, str]) -> dict[str, Any]:
    given = {
        "method": form.get("method") or "POST",
        "headers": read_headers(form.get("headers", "")),
    }
    for one in OPTIONS[:3]:
        value: Any = one.name in form
        if one.type is not bool:
            value = read_number(f"the {one.label.lower()}", form.get(one.name, ""), one.type)
        given[one.name] = one.default if value is None else value
    return given


def _form(
    request: PageRequest,
    endpoint: EndpointInfo | None,
    values: Mapping[str, object],
    problem: str | None = None,
) -> Response:
    return request.page(
        "endpoint_form",
        http_status=400 if problem else 200,
        endpoint=endpoint,
        values=values,
        methods=METHODS,
        options=OPTIONS,
        problem=problem,
    )
