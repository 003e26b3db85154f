"""The list of sources, one source's page, and their forms."""

from collections.abc import Callable

from starlette.responses import Response

from outbox.errors import Conflict, InvalidInput
from outbox.manage.views import SourceInfo
from outbox.model.names import DEFAULT_TENANT
from outbox.security.providers import OPTIONS, PROVIDERS
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.endpoints import admin_and_name
from outbox.web.sources import with_full_url

_FIELDS = ("provider", "description", *OPTIONS)


def show(request: PageRequest, problem: str = "") -> Response:
    found = request.admin.sources.list(cursor=request.query("cursor"))
    tenant = DEFAULT_TENANT if request.spans_tenants else request.admin.tenant
    return _page(request, "sources", {"owner": tenant}, problem, found=found)


def show_one(request: PageRequest, problem: str = "") -> Response:
    admin, name = admin_and_name(request)
    source = with_full_url(admin.sources.get(name), request.http)
    values = {field: getattr(source, field) or "" for field in _FIELDS}
    return _page(request, "source", values, problem, source=source)


def add(request: PageRequest) -> Response:
    typed = _typed(request, "name", "secret", *_FIELDS)
    owner = request.form.get("owner", "").strip()
    return _save(request, lambda: request.admin.for_tenant(owner).sources.add(**typed), show)


def edit(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    return _save(request, lambda: admin.sources.update(name, **_typed(request, *_FIELDS)), show_one)


def rotate(request: PageRequest) -> Response:
    (admin, name), typed = admin_and_name(request), _typed(request, "secret", "overlap")
    return _save(request, lambda: admin.sources.rotate_secret(name, **typed), show_one)


def delete(request: PageRequest) -> Response:
    admin, name = admin_and_name(request)
    admin.sources.delete(name)
    return request.redirect(request.links.to("sources"), "source_deleted")


def _typed(request: PageRequest, *fields: str) -> dict[str, str]:
    """A signature's prefix may end in a space."""
    typed = {field: request.form.get(field, "") for field in fields}
    return {field: text if field == "prefix" else text.strip() for field, text in typed.items()}


def _save(
    request: PageRequest,
    change: Callable[[], SourceInfo],
    show_again: Callable[[PageRequest, str], Response],
) -> Response:
    try:
        source = change()
    except (InvalidInput, Conflict) as error:
        return show_again(request, str(error))
    return request.redirect(request.links.to("sources", source.tenant, source.name), "saved")


def _page(
    request: PageRequest, template: str, values: dict[str, str], problem: str, **context: object
) -> Response:
    return request.page(
        template,
        http_status=400 if problem else 200,
        values=values | dict(request.form) | {"secret": ""},
        errors={},
        problem=problem,
        providers=PROVIDERS,
        options=OPTIONS,
        **context,
    )
