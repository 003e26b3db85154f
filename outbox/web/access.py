"""From a token to an `Admin` with its rights."""

import hmac
import logging
from collections.abc import Sequence

from starlette.requests import Request

from outbox.errors import ConfigurationError, Unauthorized
from outbox.manage import Admin
from outbox.manage.rights import Interface
from outbox.manage.tokens import TOKEN_PREFIX
from outbox.ops.doctor.configuration import check_api_token
from outbox.settings import Settings
from outbox.web.batching import Batcher
from outbox.web.slots import RequestSlots

log = logging.getLogger(__name__)

UNKNOWN_TOKEN = "the token is unknown, revoked or expired: ask the administrator for one"


class Access:
    def __init__(self, admin: Admin, settings: Settings, slots: RequestSlots) -> None:
        self._admin = admin
        self._token = settings.api_token.get_secret_value().strip() if settings.api_token else ""
        if not self._token:
            raise ConfigurationError(
                "the server needs the administrator's token: set OUTBOX_API_TOKEN to the output "
                "of `openssl rand -hex 32`"
            )
        if weakness := check_api_token(settings):
            # Without the key, tenants could try guesses offline, against cookies and cursors.
            if settings.secret_key is None:
                raise ConfigurationError(f"{weakness.message} {weakness.fix}")
            log.warning("%s %s", weakness.message, weakness.fix)
        self._lookups = Batcher(admin.tokens.verify_many, slots)

    def admin_for(self, token: str, interface: Interface) -> Admin | None:
        """The administrator starts in the default tenant, and any other token in its own."""
        if self._is_administrators(token):
            return self._admin.acting_for(None, interface)
        stored = self._admin.tokens.verify(token)
        return self._admin.acting_for(stored, interface) if stored else None

    async def authenticate(self, request: Request) -> Admin:
        """Find the caller of the API. Requests that arrive together share one query."""
        if not (token := bearer_token(request)):
            raise Unauthorized("a token is needed: send the header `Authorization: Bearer TOKEN`")
        if self._is_administrators(token):
            return self._admin.acting_for(None, "api")
        if token.startswith(TOKEN_PREFIX) and (stored := await self._lookups.submit(token)):
            return self._admin.acting_for(stored, "api")
        raise Unauthorized(UNKNOWN_TOKEN)

    def are_live(self, tokens: Sequence[str]) -> list[bool]:
        """Check tokens again in their request's slot, since one may be revoked during the wait."""
        stored = zip(tokens, self._admin.tokens.verify_many(tokens), strict=True)
        return [bool(info) or self._is_administrators(token) for token, info in stored]

    def _is_administrators(self, token: str) -> bool:
        return hmac.compare_digest(as_bytes(token), as_bytes(self._token))


def bearer_token(request: Request) -> str:
    """Return the request's bearer token, or "" if it has none."""
    scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
