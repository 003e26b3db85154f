"""From a token to an `Admin` with its rights."""

import hmac

from outbox.errors import OutboxError
from outbox.manage import Admin
from outbox.manage.tokens import TOKEN_PREFIX
from outbox.settings import Settings


class Unauthorized(OutboxError):
    """The token is missing, unknown or revoked."""


class Access:
    def __init__(self, admin: Admin, settings: Settings) -> None:
        self._admin = admin
        self._token = settings.api_token.get_secret_value().strip() if settings.api_token else None

    @property
    def is_open(self) -> bool:
        """No token is set, so `RequestChecks` lets in this machine alone."""
        return self._token is None

    def needs_database(self, token: str | None) -> bool:
        return token is not None and token.startswith(TOKEN_PREFIX)

    def admin_for(self, token: str | None) -> Admin:
        """The administrator starts in the default tenant. A tenant's token is restricted."""
        if token and self._token and hmac.compare_digest(_bytes(token), _bytes(self._token)):
            return self._admin
        if token and self.needs_database(token):
            if found := self._admin.tokens.verify(token):
                return self._admin.for_tenant(found.tenant).restricted()
        elif self.is_open:
            return self._admin
        if token:
            raise Unauthorized("the token is unknown or revoked: ask the administrator for one")
        raise Unauthorized("a token is needed: send the header `Authorization: Bearer TOKEN`")


def bearer_token(authorization: str | None) -> str | None:
    scheme, _, token = (authorization or "").strip().partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
