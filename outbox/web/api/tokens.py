"""Tenants' tokens. For the administrator."""

from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.views import NewToken, Page, TokenInfo
from outbox.web.api.common import Body, Cursor, Key, Limit, json_router
from outbox.web.route import Caller

router = json_router("tokens")


class Label(Body):
    """What a token is for."""

    name: Key = ""


@router.post("/tokens", status_code=201)
def create_token(admin: Caller, label: Label | None = None) -> NewToken:
    """A token for `tenant`. Its text cannot be read again."""
    return admin.tokens.create(label.name if label else "")


@router.get("/tokens")
def list_tokens(
    admin: Caller, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT
) -> Page[TokenInfo]:
    return admin.tokens.list(cursor=cursor, limit=limit)


@router.delete("/tokens/{id}", status_code=204)
def revoke_token(id: str, admin: Caller) -> None:
    """It stops working at once, on every server."""
    admin.tokens.revoke(id)
