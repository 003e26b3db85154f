"""The list of sources, one source's page, and their forms."""

from typing import Any

from starlette.responses import Response

from outbox.manage.views import SourceInfo
from outbox.model.names import DEFAULT_TENANT
from outbox.security.providers import OPTIONS, PROVIDERS
from outbox.web.dashboard.notes import SAVED
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.sources import with_full_url

_FIELDS = ("provider", "description", *OPTIONS)
_CHOICES: dict[str, Any] = {"providers": PROVIDERS, "options": OPTIONS}


def show(request: PageRequest) -> Response:
    found = request.admin.sources.list(cursor=request.query("cursor"))
    tenant = DEFAULT_TENANT if request.spans_tenants else request.admin.tenant
    return request.page("sources", {"owner": tenant}, found=found, **_CHOICES)


def show_one(request: PageRequest) -> Response:
    source = with_full_url(request.owner.sources.get(request.name), request.http)
    stored = {field: getattr(source, field) or "" for field in _FIELDS}
    return request.page("source", stored, source=source, **_CHOICES)


def add(request: PageRequest) -> Response:
    with request.noting():
        sources = request.admin.for_tenant(request.typed("owner")).sources
        return _saved(request, sources.add(**_typed(request, "name", "secret", *_FIELDS)))
    return show(request)


def edit(request: PageRequest) -> Response:
    with request.noting():
        typed = _typed(request, *_FIELDS)
        return _saved(request, request.owner.sources.update(request.name, **typed))
    return show_one(request)


def rotate(request: PageRequest) -> Response:
    with request.noting():
        typed = _typed(request, "secret", "overlap")
        return _saved(request, request.owner.sources.rotate_secret(request.name, **typed))
    return show_one(request)


def delete(request: PageRequest) -> Response:
    request.owner.sources.delete(request.name)
    return request.done("The source is deleted.", request.links.to("sources"))


def _typed(request: PageRequest, *fields: str) -> dict[str, str]:
    """A signature's prefix may end in a space."""
    typed = {field: request.form.get(field, "") for field in fields}
    return {field: text if field == "prefix" else text.strip() for field, text in typed.items()}


def _saved(request: PageRequest, source: SourceInfo) -> Response:
    return request.done(SAVED, request.links.to("sources", source.tenant, source.name))
