"""Tenants' tokens, which only the administrator manages."""

from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.views import NewToken, Page, TokenInfo
from outbox.web.api.common import Body, Cursor, Key, Limit, json_router
from outbox.web.route import CallersAdmin

router = json_router("tokens")


class Label(Body):
    """What a token is for."""

    name: Key = ""


@router.post("/tokens", status_code=201)
def create_token(admin: CallersAdmin, label: Label | None = None) -> NewToken:
    """A token for `tenant`. Its text cannot be read again."""
    return admin.tokens.create(label.name if label else "")


@router.get("/tokens")
def list_tokens(
    admin: CallersAdmin, cursor: Cursor = None, limit: Limit = DEFAULT_LIMIT
) -> Page[TokenInfo]:
    return admin.tokens.list(cursor=cursor, limit=limit)


@router.delete("/tokens/{id}", status_code=204)
def revoke_token(id: str, admin: CallersAdmin) -> None:
    """The token stops working at once, on every server."""
    admin.tokens.revoke(id)
