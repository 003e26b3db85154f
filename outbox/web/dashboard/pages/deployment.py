"""The lists that span the deployment: its tenants and its audit log."""

from typing import Any

from starlette.responses import Response

from outbox.manage.views import Page
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.listing import listing


def show_tenants(request: PageRequest) -> Response:
    prefix = (request.query("prefix") or "").strip()
    found = request.admin.tenants.list(prefix=prefix, cursor=request.query("cursor"))
    return request.page("tenants", found=found, prefix=prefix)


def show_audit_log(request: PageRequest) -> Response:
    def find(status: None, **filters: Any) -> Page[Any]:
        action = (request.query("action") or "").strip() or None
        return request.admin.audit_log.list(action=action, **filters)

    return listing(request, "audit_log", {}, ["action"], find)
