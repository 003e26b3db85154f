"""Tokens and portal links, which only the administrator manages."""

from typing import Annotated

from fastapi import Request
from pydantic import Field

from outbox.manage.rights import Permission
from outbox.manage.tokens import DEFAULT_LINK_LIFE
from outbox.manage.views import NewToken, Page, PortalLink, TokenInfo
from outbox.web.api.common import Body, Key, Paging, json_router
from outbox.web.route import CallersAdmin, base_url

router = json_router("tokens")

_DURATION = "Seconds, or such as `15m` or `30d`."


class Label(Body):
    """What a token is for. By default it has every scope and never expires."""

    name: Key = ""
    scopes: Annotated[list[Permission], Field(min_length=1)] | None = None
    expires_in: float | str | None = Field(None, description=_DURATION)


class LinkOptions(Body):
    """How long a portal link lasts, and whether its holder may change anything."""

    expires_in: float | str = Field(DEFAULT_LINK_LIFE, description=_DURATION)
    read_only: bool = False


@router.post("/tokens", status_code=201)
def create_token(admin: CallersAdmin, label: Label | None = None) -> NewToken:
    """Create a token for `tenant`, whose text cannot be read again. One for `*` can only read."""
    return admin.tokens.create(**dict(label or ()))


@router.get("/tokens")
def list_tokens(admin: CallersAdmin, page: Paging) -> Page[TokenInfo]:
    return admin.tokens.list(**page)


@router.delete("/tokens/{id}", status_code=204)
def revoke_token(id: str, admin: CallersAdmin) -> None:
    """The token stops working at once, on every server."""
    admin.tokens.revoke(id)


@router.post("/portal-links", status_code=201)
def create_portal_link(
    request: Request, admin: CallersAdmin, options: LinkOptions | None = None
) -> PortalLink:
    """Create a link that signs a customer in to the portal of `tenant`."""
    return admin.tokens.create_portal_link(**dict(options or ()), base_url=base_url(request))
