"""The kind `pull`, and the secret with which its consumers log in."""

import hmac
import re
import secrets
from datetime import datetime

from outbox.endpoints.kinds import Secret, Spec, Target
from outbox.endpoints.options import OPTIONS, PORTAL
from outbox.errors import InvalidInput
from outbox.security.signing import rotated_keys, shown_overlap

SECRET_PREFIX = "obp_"
_SECRET = re.compile(rf"{SECRET_PREFIX}([0-9a-f]{{24}})_([0-9a-f]{{64}})")


def endpoint_id_in(secret: str) -> str | None:
    """A secret names its endpoint, so a consumer need not know its tenant."""
    return match[1] if (match := _SECRET.fullmatch(secret)) else None


def accepts(target: Target, secret: str, now: datetime) -> bool:
    return any(
        hmac.compare_digest(entry["key"], secret.rpartition("_")[2])
        for entry in target.secret["keys"]
        if "until" not in entry or now.timestamp() < entry["until"]
    )


def _rotate(target: Target, *, secret: str | None = None, overlap_until: datetime) -> Target:
    if secret is not None:
        raise InvalidInput("the outbox makes a pull endpoint's secret: leave it out")
    keys = rotated_keys(target.secret["keys"], secrets.token_hex(32), overlap_until)
    return Target(shown_overlap(keys), {"keys": keys})


PULL = Spec(
    summary="a pull endpoint, whose consumers fetch its events",
    describe=lambda shown: "Fetched by its consumers",
    build=lambda settings: Target({}, {"keys": [{"key": secrets.token_hex(32)}]}),
    options=(*OPTIONS, PORTAL),
    secret=Secret(
        "Its consumers log in with",
        lambda id_, target: f"{SECRET_PREFIX}{id_}_{target.secret['keys'][0]['key']}",
        _rotate,
    ),
)
