"""Creating, revoking and verifying tokens: `admin.tokens`."""

import hashlib
import hmac
import re
import secrets

from outbox.manage.paging import DEFAULT_LIMIT, page_of, read_cursor
from outbox.manage.scope import Scope
from outbox.manage.views import NewToken, Page, TokenInfo
from outbox.model.fields import read_text
from outbox.store.catalog.tokens import TokenRow

TOKEN_PREFIX = "obx_"
_TOKEN = re.compile(rf"{TOKEN_PREFIX}([0-9a-f]{{16}})_[0-9a-f]{{64}}")


class Tokens:
    """Only the administrator may manage tokens."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def create(self, name: str = "") -> NewToken:
        """A token for this tenant. Its text cannot be read again. `name` is a label."""
        scope = self._scope
        scope.require_administrator("create tokens")
        tenant, name = scope.one_tenant("create a token"), read_text("name", name)
        token_id, now = secrets.token_hex(8), scope.now()
        token = f"{TOKEN_PREFIX}{token_id}_{secrets.token_hex(32)}"
        scope.store.tokens.insert(
            TokenRow(_id=token_id, tenant=tenant, name=name, hash=_digest(token), createdAt=now)
        )
        return NewToken(token_id, tenant, name, now, token)

    def list(self, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT) -> Page[TokenInfo]:
        self._scope.require_administrator("list tokens")
        after = read_cursor(cursor, limit)
        found = self._scope.store.tokens.page(self._scope.tenant, after, limit)
        return page_of(map(_view, found.rows), found.next)

    def revoke(self, token_id: str) -> None:
        """The token stops working at once, on every server."""
        scope = self._scope
        scope.require_administrator("revoke tokens")
        if whole := _TOKEN.fullmatch(read_text("the token's id", token_id)):
            token_id = whole[1]
        if not scope.store.tokens.delete(scope.tenant, token_id):
            raise scope.missing("token", token_id)

    def verify(self, token: str) -> TokenInfo | None:
        """Look a token up by its text, in any tenant. None if it is unknown or revoked."""
        self._scope.require_administrator("verify tokens")
        match = _TOKEN.fullmatch(token)
        row = self._scope.store.tokens.find(match[1]) if match else None
        return _view(row) if row and hmac.compare_digest(row["hash"], _digest(token)) else None


def _digest(token: str) -> str:
    # 256 random bits need no slow hash.
    return hashlib.sha256(token.encode()).hexdigest()


def _view(row: TokenRow) -> TokenInfo:
    return TokenInfo(row["_id"], row["tenant"], row["name"], row["createdAt"])
