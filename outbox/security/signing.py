"""Standard Webhooks signatures: `v1` with a shared secret, `v2a` with an Ed25519 key."""

import base64
import hmac
import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from standardwebhooks import WebhookAsymmetricSigner

from outbox.errors import InvalidInput

Signing = Literal["hmac", "ed25519"]
# A signer makes one entry of `webhook-signature` from the webhook id, the timestamp and the body.
Signer = Callable[[str, int, bytes], str]

MAX_OLD_KEYS = 4
MIN_SECRET_BYTES = 16
MAX_SECRET_BYTES = 128
_PREFIXES = {"hmac": "whsec_", "ed25519": "whsk_"}


def generate_secret(signing: str = "hmac") -> str:
    if signing not in _PREFIXES:
        raise InvalidInput(f"signing {signing!r:.40} is not known: use 'hmac' or 'ed25519'")
    return _PREFIXES[signing] + base64.b64encode(os.urandom(32)).decode()


def check_secret(secret: object) -> str:
    """Return `secret` with its base64 padded, if it can sign. No error quotes it."""
    secret = secret.strip() if isinstance(secret, str) else secret  # A file adds a line break.
    if not isinstance(secret, str) or not secret.startswith(tuple(_PREFIXES.values())):
        raise InvalidInput(
            "the secret must start with whsec_ (shared) or whsk_ (an Ed25519 private key), "
            "followed by base64: leave it out to have one made"
        )
    signing = signing_of(secret)
    try:
        key = _key_bytes(secret)
    except ValueError:
        raise InvalidInput(
            f"the secret is not base64 after {_PREFIXES[signing]}: leave it out to have one made"
        ) from None
    if signing == "ed25519" and len(key) != 32:
        raise InvalidInput(f"a whsk_ secret must hold the 32-byte seed, not {len(key)} bytes")
    if not MIN_SECRET_BYTES <= len(key) <= MAX_SECRET_BYTES:
        raise InvalidInput(
            f"a whsec_ secret must hold {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES} bytes, "
            f"not {len(key)}: leave it out to have one made"
        )
    return _PREFIXES[signing] + base64.b64encode(key).decode()


def rotated_keys(
    keys: Sequence[dict[str, Any]], key: str, overlap_until: datetime
) -> list[dict[str, Any]]:
    """Put `key` first. Each older one counts `until` the end of the overlap at the latest."""
    until = overlap_until.replace(tzinfo=overlap_until.tzinfo or UTC).timestamp()
    old = [
        {"key": entry["key"], "until": min(entry.get("until", until), until)}
        for entry in keys
        if entry["key"] != key
    ]
    return [{"key": key}, *old[:MAX_OLD_KEYS]]


def signing_of(secret: str) -> Signing:
    return "ed25519" if secret.startswith(_PREFIXES["ed25519"]) else "hmac"


def receiver_key(secret: str) -> str:
    """What verifies this secret's signatures: the secret itself, or its `whpk_` public key."""
    return secret if signing_of(secret) == "hmac" else WebhookAsymmetricSigner(secret).public_key()


def make_signer(secret: str, endpoint_id: str) -> Signer:
    if signing_of(secret) == "ed25519":
        private = WebhookAsymmetricSigner(secret)
        return lambda webhook_id, timestamp, body: private.sign(
            endpoint_id, webhook_id, datetime.fromtimestamp(timestamp, UTC), body
        )
    keyed = hmac.new(_key_bytes(secret), digestmod="sha256")

    def sign(webhook_id: str, timestamp: int, body: bytes) -> str:
        mac = keyed.copy()
        mac.update(f"{webhook_id}.{timestamp}.".encode())
        mac.update(body)
        return "v1," + base64.b64encode(mac.digest()).decode()

    return sign


def _key_bytes(secret: str) -> bytes:
    text = secret.partition("_")[2].rstrip("=")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def shown_overlap(keys: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if len(keys) == 1:
        return {}
    return {"overlapUntil": datetime.fromtimestamp(keys[1]["until"], UTC).isoformat()}
