"""Creating, revoking and verifying tokens and portal links: `admin.tokens`."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable, Sequence
from datetime import timedelta

from outbox.errors import ConfigurationError, Conflict, InvalidInput, NotFound
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.rights import PERMISSIONS
from outbox.manage.scope import Section
from outbox.manage.views import NewToken, Page, PortalLink, TokenInfo
from outbox.model.durations import Duration, to_seconds
from outbox.model.fields import read_text
from outbox.model.names import EVERY_TENANT
from outbox.model.tasks import TASKS_TENANT
from outbox.store.catalog.tokens import TokenRow

TOKEN_PREFIX = "obx_"
DEFAULT_LINK_LIFE = "1h"
MAX_LINK_LIFE = timedelta(days=30)

_TOKEN = re.compile(rf"{TOKEN_PREFIX}([0-9a-f]{{16}})_[0-9a-f]{{64}}")


class Tokens(Section):
    """Only the administrator may manage tokens."""

    def create(
        self,
        name: str = "",
        *,
        scopes: Iterable[str] | None = None,
        expires_in: Duration | None = None,
    ) -> NewToken:
        """Create a token for this tenant, whose text cannot be read again. `name` is a label.

        By default it has every scope and never expires. The tenant "*" can have a token with
        the scope `read` alone, which reads every tenant.
        """
        scope = self._scope
        scope.require_administrator("create tokens")
        chosen = None if scopes is None else _read_scopes(scopes)
        if scope.tenant != EVERY_TENANT or chosen != ["read"]:
            scope.one_tenant("create a token that can do more than read")
        life = None if expires_in is None else _read_life(expires_in)
        return self._issue(read_text("name", name), chosen, life, portal=False)

    def create_portal_link(
        self,
        *,
        expires_in: Duration = DEFAULT_LINK_LIFE,
        read_only: bool = False,
        base_url: str | None = None,
    ) -> PortalLink:
        """Create a link that signs a customer in. It starts with OUTBOX_PUBLIC_URL by default."""
        scope = self._scope
        scope.require_administrator("create portal links")
        scope.one_tenant("create a portal link")
        if (life := _read_life(expires_in)) > MAX_LINK_LIFE:
            raise InvalidInput(
                f"a portal link lasts at most {MAX_LINK_LIFE.days} days: ask for less"
            )
        if not (base_url := base_url or scope.settings.public_url):
            raise ConfigurationError(
                "a portal link needs the address at which browsers reach `outbox serve`: "
                "set OUTBOX_PUBLIC_URL"
            )
        new = self._issue(
            "portal", ["read"] if read_only else ["read", "manage"], life, portal=True
        )
        url = f"{base_url.rstrip('/')}/portal?token={new.token}"
        return PortalLink(new.id, url, new.token, new.created_at + life)

    def list(
        self, *, portal: bool | None = None, cursor: str | None = None, limit: int = DEFAULT_LIMIT
    ) -> Page[TokenInfo]:
        """`portal` picks the tokens of portal links, or the others."""
        self._scope.require_administrator("list tokens")
        after = self._position(cursor, limit)
        found = self._store.tokens.page(self._scope.tenant, after, limit, portal)
        return self._page(map(_view, found.rows), found.next)

    def revoke(self, token_id: str) -> str:
        """The token stops working at once, on every server. Returns its id."""
        scope = self._scope
        scope.require_administrator("revoke tokens")
        given = read_text("the token's id", token_id).strip()
        token_id = match[1] if (match := _TOKEN.fullmatch(given)) else given
        if not re.fullmatch("[0-9a-f]{16}", token_id):  # It may be a secret, so it is not quoted.
            raise NotFound("there is no such token: give its id from a listing, or the whole token")
        row = scope.store.tokens.find([token_id]).get(token_id)
        if row is None or scope.tenant not in (row["tenant"], EVERY_TENANT):
            raise scope.missing("token", token_id)
        owner = scope.for_tenant(row["tenant"])
        try:
            with owner.audited("token.revoked", token_id, name=row["name"] or None):
                scope.store.tokens.delete(token_id)
        except Conflict:  # An erasure refuses changes, and may have died before it took the token.
            owner.record_during_erasure("token.revoked")
            scope.store.tokens.delete(token_id)
        return token_id

    def verify(self, token: str) -> TokenInfo | None:
        """Look a token up by its text. Returns None if it is unknown, revoked or expired."""
        return self.verify_many([token])[0]

    def verify_many(self, tokens: Sequence[str]) -> Sequence[TokenInfo | None]:
        """Do what `verify` does for each token, with one query."""
        scope = self._scope
        scope.require_administrator("verify tokens")
        ids = {token: match[1] for token in set(tokens) if (match := _TOKEN.fullmatch(token))}
        if not ids:
            return [None] * len(tokens)
        rows = scope.publishing_store.tokens.find_live(set(ids.values()), scope.now())
        valid = {
            token: _view(row)
            for token, token_id in ids.items()
            if (row := rows.get(token_id))
            and _matches(token, row["hash"])
            and row["tenant"] != TASKS_TENANT
        }
        return [valid.get(token) for token in tokens]

    def _issue(
        self, name: str, scopes: Sequence[str] | None, life: timedelta | None, *, portal: bool
    ) -> NewToken:
        scope = self._scope
        token_id, now = secrets.token_hex(8), scope.now()
        token = f"{TOKEN_PREFIX}{token_id}_{secrets.token_hex(32)}"
        row = TokenRow(
            _id=token_id, tenant=scope.tenant, name=name, hash=_digest(token), createdAt=now
        )
        if scopes is not None:
            row["scopes"] = scopes
        if life is not None:
            row["expiresAt"] = now + life
        if portal:
            row["portal"] = True
        action = "portal_link.created" if portal else "token.created"
        details = {"name": name or None, "scopes": scopes, "expiresAt": row.get("expiresAt")}
        with scope.audited(action, token_id, **details):
            scope.store.tokens.insert(row)
        return NewToken(**vars(_view(row)), token=token)


def _read_scopes(scopes: Iterable[str]) -> list[str]:
    given = [scopes] if isinstance(scopes, str) else list(scopes)
    if not given or any(one not in PERMISSIONS for one in given):
        raise InvalidInput(f"scopes must be one or more of {', '.join(PERMISSIONS)}")
    return [one for one in PERMISSIONS if one in given]


def _read_life(expires_in: Duration) -> timedelta:
    if not (milliseconds := round(to_seconds(expires_in) * 1000)):
        raise InvalidInput("the token would expire at once: give a longer time, such as 1h")
    return timedelta(milliseconds=milliseconds)


def _digest(token: str) -> str:
    """256 random bits need no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


def _matches(token: str, digest: str) -> bool:
    """Format 1 hashed some tokens with a prefix. Without their text, they cannot be converted."""
    return any(hmac.compare_digest(digest, _digest(text)) for text in (token, f"limited:{token}"))


def _view(row: TokenRow) -> TokenInfo:
    scopes = tuple(row.get("scopes", PERMISSIONS))
    return TokenInfo.of_row(row, id=row["_id"], scopes=scopes, portal=row.get("portal", False))
