"""Sessions that no server has to remember.

The cookie is the token, encrypted under a key that every server derives from its settings. Each
request checks that token anew, so a revoked token ends its sessions, and a changed
OUTBOX_API_TOKEN ends all.
"""

import base64
import hashlib
from functools import cached_property

from cryptography.fernet import Fernet, InvalidToken

from outbox.manage import Admin
from outbox.model.names import EVERY_TENANT
from outbox.settings import Settings
from outbox.web.access import Access, Unauthorized

SESSION_COOKIE = "outbox_session"
SESSION_SECONDS = 12 * 3600

_SALT = b"celery-mongo-outbox session 1"


class Sessions:
    def __init__(self, access: Access, settings: Settings) -> None:
        self._access = access
        self._secrets = (settings.api_token, settings.secret_key)

    @property
    def required(self) -> bool:
        return not self._access.is_open

    def start(self, token: str) -> str | None:
        """Return the session cookie for a token, or None if the token is not valid."""
        if self._rights_of(token) is None:
            return None
        return self._cipher.encrypt(_as_bytes(token)).decode().rstrip("=")

    def resume(self, cookie: str) -> Admin | None:
        if not self.required:
            return self._rights_of(None)
        padded = cookie + "=" * (-len(cookie) % 4)
        try:
            token = self._cipher.decrypt(_as_bytes(padded), ttl=SESSION_SECONDS)
        except InvalidToken:
            return None
        return self._rights_of(token.decode())

    def _rights_of(self, token: str | None) -> Admin | None:
        try:
            admin = self._access.admin_for(token)
        except Unauthorized:
            return None
        return admin if admin.is_restricted else admin.for_tenant(EVERY_TENANT)

    @cached_property
    def _cipher(self) -> Fernet:
        # A tenant holds a cookie and knows its content, so guesses at the key are made costly.
        material = "\0".join(one.get_secret_value() if one else "" for one in self._secrets)
        key = hashlib.scrypt(_as_bytes(material), salt=_SALT, n=2**14, r=8, p=1, dklen=32)
        return Fernet(base64.urlsafe_b64encode(key))


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
