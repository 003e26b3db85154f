"""The administrator's pages about tenants: their list, tokens, portal links, limits and audit log.

Each is about the tenant that is chosen in the menu, or else about all.
"""

from typing import Any

from starlette.responses import Response

from outbox.manage.tenants import RANGES, read_limit
from outbox.manage.tokens import DEFAULT_LINK_LIFE
from outbox.model.names import EVERY_TENANT
from outbox.store.catalog.tenants import Limits
from outbox.web.dashboard.forms import noting
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.listing import listing


def show_tenants(request: PageRequest) -> Response:
    prefix = request.trimmed("prefix") or ""
    found = request.admin.tenants.list(prefix=prefix, cursor=request.query("cursor"))
    return request.page("tenants", found=found, prefix=prefix)


def show_audit_log(request: PageRequest) -> Response:
    own: dict[str, Any] = {name: request.trimmed(name) for name in ("action", "actor", "endpoint")}

    def find(status: None, **filters: Any) -> Any:
        return request.admin.audit_log.list(**own, **filters)

    return listing(request, "audit_log", {}, [*own], find)


def tokens(request: PageRequest, section: str = "tokens") -> Response:
    """List the tokens or the portal links. A post creates one, which the next page shows."""
    admin, form, errors = request.admin, request.form, dict[str, str]()
    purpose, is_link = f"{section} of {admin.tenant}", section == "portal-links"
    if form:
        with noting(errors):
            text = _new_link(request) if is_link else _new_token(request)
            return request.redirect_carrying(request.links.to(section), purpose, text)
    found = admin.tokens.list(portal=is_link, cursor=request.query("cursor"))
    new = request.carried(purpose) or ""
    is_valid = admin.tokens.verify(new.rpartition("=")[2])
    return request.form_page(
        "tokens", errors, {}, section=section, found=found, new=new if is_valid else None
    )


def portal_links(request: PageRequest) -> Response:
    return tokens(request, "portal-links")


def revoke(request: PageRequest) -> Response:
    request.admin.tokens.revoke(request.path("id"))
    return request.redirect(request.back(request.links.to("tokens")), "revoked")


def limits(request: PageRequest) -> Response:
    tenants, name, errors = request.admin.tenants, request.admin.tenant, dict[str, str]()
    own, typed = tenants.own_limits(name), dict[str, Any]()
    for limit in RANGES:
        with noting(errors, limit):
            if text := request.form.get(limit, "").strip():
                typed[limit] = read_limit(limit, text)
    if request.form and not errors:
        if typed != own:
            tenants.set_limits(name, **typed)
        return request.redirect(
            request.links.to("limits"), "saved" if typed != own else "unchanged"
        )
    defaults = Limits()._asdict() | (
        {} if request.spans_tenants else tenants.own_limits(EVERY_TENANT)
    )
    return request.form_page("limits", errors, own, defaults=defaults)


def _new_token(request: PageRequest) -> str:
    name, life = (request.form.get(field, "").strip() for field in ("name", "expires_in"))
    scopes = request.form.getlist("scopes")
    return request.admin.tokens.create(name, scopes=scopes, expires_in=life or None).token


def _new_link(request: PageRequest) -> str:
    here = f"{'https' if request.is_https else 'http'}://{request.http.url.netloc}{request.root}"
    return request.admin.tokens.create_portal_link(
        expires_in=request.form.get("expires_in", "").strip() or DEFAULT_LINK_LIFE,
        read_only="read_only" in request.form,
        base_url=request.settings.public_url or here,
    ).url
