"""The administrator's pages about tenants: their list, tokens, portal links, limits and audit log.

Each is about the tenant that is chosen in the menu, or else about all.
"""

from typing import Any

from starlette.responses import Response

from outbox.manage.tenants import RANGES, read_limit
from outbox.manage.tokens import DEFAULT_LINK_LIFE
from outbox.model.names import EVERY_TENANT
from outbox.store.catalog.tenants import Limits
from outbox.web.dashboard.notes import SAVED, UNCHANGED
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.paging import NOTHING


def show_tenants(request: PageRequest) -> Response:
    prefix = request.trimmed("prefix") or ""
    found = request.admin.tenants.list(prefix=prefix, cursor=request.query("cursor"))
    return request.page("tenants", found=found, prefix=prefix)


def show_audit_log(request: PageRequest) -> Response:
    own: dict[str, Any] = {name: request.trimmed(name) for name in ("action", "actor", "endpoint")}
    found = NOTHING
    with request.noting():
        found = request.admin.audit_log.list(
            cursor=request.query("cursor"), **own, **request.period()
        )
    return request.page("audit_log", found=found, filters=request.filters(*own, "since", "until"))


def tokens(request: PageRequest, section: str = "tokens") -> Response:
    """List the tokens or the portal links. A post creates one, which the next page shows."""
    admin, is_link = request.admin, section == "portal-links"
    about = f"{section} of {admin.tenant}"
    if request.is_post:
        with request.noting():
            text = _new_link(request) if is_link else _new_token(request)
            return request.carry(request.redirect(request.links.to(section)), "reveal", text, about)
    found = admin.tokens.list(portal=is_link, cursor=request.query("cursor"))
    new = request.carried("reveal", about) or ""
    is_valid = admin.tokens.verify(new.rpartition("=")[2])
    return request.page("tokens", section=section, found=found, new=new if is_valid else None)


def portal_links(request: PageRequest) -> Response:
    return tokens(request, "portal-links")


def revoke(request: PageRequest) -> Response:
    request.admin.tokens.revoke(request.path("id"))
    return request.done("It is revoked, and has stopped working.", request.links.to("tokens"))


def limits(request: PageRequest) -> Response:
    tenants, name = request.admin.tenants, request.admin.tenant
    own, typed = tenants.own_limits(name), dict[str, Any]()
    for limit in RANGES:
        with request.noting(limit):
            if text := request.typed(limit):
                typed[limit] = read_limit(limit, text)
    if request.is_post and not request.errors:
        if typed != own:
            tenants.set_limits(name, **typed)
        return request.done(SAVED if typed != own else UNCHANGED, request.links.to("limits"))
    defaults = Limits()._asdict() | (
        {} if request.spans_tenants else tenants.own_limits(EVERY_TENANT)
    )
    return request.page("limits", own, defaults=defaults)


def _new_token(request: PageRequest) -> str:
    scopes, life = request.form.getlist("scopes"), request.typed("expires_in") or None
    return request.admin.tokens.create(request.typed("name"), scopes=scopes, expires_in=life).token


def _new_link(request: PageRequest) -> str:
    return request.admin.tokens.create_portal_link(
        expires_in=request.typed("expires_in") or DEFAULT_LINK_LIFE,
        read_only="read_only" in request.form,
        base_url=request.base_url,
    ).url
