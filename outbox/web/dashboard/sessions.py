"""Sessions that no server has to remember.

The cookie is the token, encrypted under a key that every server derives from its settings. Each
request checks that token anew, so a revoked or expired token ends its sessions, and a changed
OUTBOX_API_TOKEN ends all.
"""

import base64
import hashlib
import hmac
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from cryptography.fernet import Fernet, InvalidToken

from outbox.errors import Unauthorized
from outbox.manage import Admin
from outbox.model.names import EVERY_TENANT
from outbox.settings import Settings
from outbox.web.access import Access

SESSION_SECONDS = 12 * 3600

_SALT = b"celery-mongo-outbox session 1"


class Session(NamedTuple):
    admin: Admin
    identity: str  # It is the same after a new sign-in, so that forms in other tabs stay valid.


class Sessions:
    """The portal accepts only the tokens of portal links, and the dashboard only the others."""

    def __init__(
        self, access: Access, settings: Settings, interface: Literal["dashboard", "portal"]
    ) -> None:
        self._access = access
        self._interface = interface
        self._secrets = (settings.api_token, settings.secret_key)

    def verify(self, token: str) -> Session | None:
        try:
            admin = self._access.admin_for(token, interface=self._interface)
        except Unauthorized:
            return None
        if admin.is_portal != (self._interface == "portal") or not admin.may("read"):
            return None
        if admin.is_portal:  # The owner's site makes a new link, and so a new token, for each tab.
            return Session(admin, f"portal {admin.tenant}")
        return Session(
            admin.for_tenant(EVERY_TENANT) if admin.may_choose_tenant else admin, f"token {token}"
        )

    def cookie_for(self, text: str) -> str:
        return self._cipher.encrypt(_as_bytes(text)).decode().rstrip("=")

    def read_cookie(self, cookie: str, seconds: int) -> str:
        """Return its text, which is empty if it is not ours or is older than `seconds`."""
        padded = cookie + "=" * (-len(cookie) % 4)
        try:
            return self._cipher.decrypt(_as_bytes(padded), ttl=seconds).decode()
        except InvalidToken:
            return ""

    def resume(self, cookie: str) -> Session | None:
        token = self.read_cookie(cookie, SESSION_SECONDS)
        return self.verify(token) if token else None

    def csrf_token(self, nonce: str, identity: str) -> str:
        """The token depends on who is signed in, as a sibling host can plant the nonce's cookie."""
        return hmac.new(self._keys[32:], _as_bytes(f"{nonce}\n{identity}"), "sha256").hexdigest()

    @cached_property
    def _cipher(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._keys[:32]))

    @cached_property
    def _keys(self) -> bytes:
        material = "\0".join(one.get_secret_value() if one else "" for one in self._secrets)
        return _derive(material)


@lru_cache(maxsize=8)
def _derive(material: str) -> bytes:
    # A tenant holds a cookie and knows its content, so guesses at the key are made costly.
    return hashlib.scrypt(_as_bytes(material), salt=_SALT, n=2**14, r=8, p=1, dklen=64)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
