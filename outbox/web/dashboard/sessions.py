"""Sessions that no server has to remember.

The cookie is the token, encrypted under a key that every server derives from its settings. Each
request checks that token anew, so a revoked or expired token ends its sessions, and a changed
OUTBOX_API_TOKEN ends all.
"""

import base64
import hashlib
import hmac
from functools import lru_cache
from typing import Literal, NamedTuple

from cryptography.fernet import Fernet, InvalidToken

from outbox.manage import Admin
from outbox.model.names import EVERY_TENANT
from outbox.settings import Settings
from outbox.web.access import Access, as_bytes

SESSION_SECONDS = 12 * 3600

_SALT = b"celery-mongo-outbox session 1"


class Session(NamedTuple):
    admin: Admin
    identity: str  # A new sign-in keeps the identity, so that forms in other tabs stay valid.


class Sessions:
    """The portal accepts only the tokens of portal links, and the dashboard only the others."""

    def __init__(
        self, access: Access, settings: Settings, interface: Literal["dashboard", "portal"]
    ) -> None:
        self._access = access
        self._interface = interface
        secrets = (settings.api_token, settings.secret_key)
        keys = _derive("\0".join(one.get_secret_value() if one else "" for one in secrets))
        self._cipher, self._signing_key = Fernet(base64.urlsafe_b64encode(keys[:32])), keys[32:]

    def verify(self, token: str) -> Session | None:
        admin = self._access.admin_for(token, self._interface)
        if not admin or admin.is_portal != (self._interface == "portal") or not admin.may("read"):
            return None
        if admin.is_portal:  # The owner's site makes a new link, and so a new token, for each tab.
            return Session(admin, f"portal {admin.tenant}")
        return Session(
            admin.for_tenant(EVERY_TENANT) if admin.may_choose_tenant else admin, f"token {token}"
        )

    def cookie_for(self, text: str) -> str:
        return self._cipher.encrypt(as_bytes(text)).decode().rstrip("=")

    def read_cookie(self, cookie: str, seconds: int) -> str:
        """Return its text, which is empty if it is not ours or is older than `seconds`."""
        padded = cookie + "=" * (-len(cookie) % 4)
        try:
            return self._cipher.decrypt(as_bytes(padded), ttl=seconds).decode()
        except InvalidToken:
            return ""

    def resume(self, cookie: str) -> Session | None:
        token = self.read_cookie(cookie, SESSION_SECONDS)
        return self.verify(token) if token else None

    def sign(self, text: str, identity: str) -> str:
        """The signature depends on who is signed in, as a sibling host can plant a cookie."""
        return hmac.new(self._signing_key, as_bytes(f"{text}\n{identity}"), "sha256").hexdigest()


@lru_cache(maxsize=8)
def _derive(material: str) -> bytes:
    # A tenant holds a cookie and knows its content, so guesses at the key are made costly.
    return hashlib.scrypt(as_bytes(material), salt=_SALT, n=2**14, r=8, p=1, dklen=64)
