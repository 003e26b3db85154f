"""Encrypts the secrets of endpoints and sources for storage.

The format is in docs/reference/storage.md.
"""

import json
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from outbox.errors import ConfigurationError, FormatError

if TYPE_CHECKING:
    from outbox.settings import Settings

_VERSION = b"\x01"
# Format 1 also used this byte, for the same layout. The byte is authenticated, so only a holder of
# the key could change it, and the process that migrates need not be one.
_HIGHEST_VERSION = b"\x02"
_SALT = b"celery-mongo-outbox sealed 1"
_KEY_ID = 8
_HEADER = len(_VERSION) + _KEY_ID
_NONCE = 12


class SecretBox:
    """Seals under the current key, and opens under that or an old one.

    A missing key is an error only on use: a deployment with handlers alone needs none.
    """

    def __init__(self, key: str | None, old_keys: Sequence[str] = ()) -> None:
        self._current = _derive(key)[0] if key else None
        self._ciphers = dict(_derive(text) for text in (*old_keys, key) if text)

    @classmethod
    def from_settings(cls, settings: "Settings") -> Self:
        key = settings.secret_key.get_secret_value() if settings.secret_key else None
        return cls(key, [old.get_secret_value() for old in settings.old_secret_keys])

    @property
    def key_ids(self) -> frozenset[str]:
        """The ids of the keys that the box holds, in hex. An id tells nothing of its key."""
        return frozenset(key_id.hex() for key_id in self._ciphers)

    @staticmethod
    def key_id_of(sealed: bytes) -> str:
        return _key_id(sealed).hex()

    def can_open(self, sealed: bytes) -> bool:
        """Whether the box holds the key that sealed it. Nothing is decrypted."""
        return _key_id(sealed) in self._ciphers

    def seal(self, endpoint_id: str, secret: Mapping[str, Any]) -> bytes:
        if self._current is None:
            raise ConfigurationError(
                "OUTBOX_SECRET_KEY is not set, and it encrypts stored secrets: set it to the "
                "same 32 or more characters on every node, as from `openssl rand -hex 32`"
            )
        nonce = os.urandom(_NONCE)
        text = json.dumps(dict(secret), separators=(",", ":")).encode()
        cipher = self._ciphers[self._current]
        header = _VERSION + self._current
        return header + nonce + cipher.encrypt(nonce, text, header + endpoint_id.encode())

    def open(self, endpoint_id: str, sealed: bytes) -> dict[str, Any]:
        sealed = bytes(sealed)
        header, nonce = sealed[:_HEADER], sealed[_HEADER : _HEADER + _NONCE]
        if header[:1] > _HIGHEST_VERSION:
            raise FormatError("a newer release sealed these secrets: upgrade this node")
        if len(nonce) < _NONCE:
            raise _damaged()
        cipher = self._ciphers.get(_key_id(sealed))
        if cipher is None:
            raise ConfigurationError(
                "its secrets were sealed under another OUTBOX_SECRET_KEY: "
                "set that key again, or add it to OUTBOX_OLD_SECRET_KEYS"
                if self._current
                else "OUTBOX_SECRET_KEY is not set: set the key that sealed its secrets"
            )
        try:
            text = cipher.decrypt(nonce, sealed[_HEADER + _NONCE :], header + endpoint_id.encode())
        except InvalidTag:
            raise _damaged() from None
        secret: dict[str, Any] = json.loads(text)
        return secret

    def is_current(self, sealed: bytes) -> bool:
        """Whether it is sealed under OUTBOX_SECRET_KEY, and so needs no old key."""
        return _key_id(sealed) == self._current


def _key_id(sealed: bytes) -> bytes:
    return bytes(sealed[len(_VERSION) : _HEADER])


@lru_cache(maxsize=32)
def _derive(key: str) -> tuple[bytes, AESGCM]:
    # The setting may be a phrase, so each guess at it from a stolen database is made costly.
    scrypt = Scrypt(salt=_SALT, length=32 + _KEY_ID, n=2**14, r=8, p=1)
    derived = scrypt.derive(key.encode(errors="surrogateescape"))
    return derived[32:], AESGCM(derived[:32])


def _damaged() -> ConfigurationError:
    return ConfigurationError(
        "its sealed secrets are damaged or belong to another endpoint or source: "
        "restore its document from a backup, or create it again"
    )
