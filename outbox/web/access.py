"""From a token to an `Admin` with its rights."""

import hmac
from typing import TypeGuard

from outbox.errors import ConfigurationError, Unauthorized
from outbox.manage import Admin
from outbox.manage.consumer import Consumer
from outbox.manage.rights import Interface
from outbox.manage.tokens import TOKEN_PREFIX
from outbox.manage.views import TokenInfo
from outbox.settings import Settings
from outbox.web.batching import Batcher
from outbox.web.slots import RequestSlots


class Access:
    def __init__(self, admin: Admin, settings: Settings, slots: RequestSlots) -> None:
        self._admin = admin
        self._token = settings.api_token.get_secret_value().strip() if settings.api_token else ""
        if not self._token:
            raise ConfigurationError(
                "the server needs the administrator's token: set OUTBOX_API_TOKEN to the output "
                "of `openssl rand -hex 32`"
            )
        self._lookups = Batcher(admin.tokens.verify_many, slots)

    def admin_for(self, token: str | None, interface: Interface = "dashboard") -> Admin:
        """The administrator starts in the default tenant, and any other token in its own."""
        stored = self._admin.tokens.verify(token) if self._is_stored(token) else None
        return self._admit(token, stored, interface)

    async def admin_for_api(self, token: str | None) -> Admin:
        stored = await self._lookups.submit(token) if self._is_stored(token) else None
        return self._admit(token, stored, "api")

    def consumer_for(self, secret: str, name: str) -> Consumer:
        return self._admin.endpoints.consumer(name, secret=secret)

    def _admit(self, token: str | None, stored: TokenInfo | None, interface: Interface) -> Admin:
        if stored or self._is_administrators(token):
            return self._admin.acting_for(stored, interface)
        if token:
            raise Unauthorized(
                "the token is unknown, revoked or expired: ask the administrator for one"
            )
        raise Unauthorized("a token is needed: send the header `Authorization: Bearer TOKEN`")

    def _is_administrators(self, token: str | None) -> bool:
        return hmac.compare_digest(_bytes(token or ""), _bytes(self._token))

    def _is_stored(self, token: str | None) -> TypeGuard[str]:
        return (
            token is not None
            and token.startswith(TOKEN_PREFIX)
            and not self._is_administrators(token)
        )


def bearer_token(authorization: str | None) -> str | None:
    scheme, _, token = (authorization or "").strip().partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
