"""What an endpoint's own headers may be, and which of them are credentials."""

import re

from outbox.errors import InvalidInput
from outbox.model.headers import check_headers

ROUTING_KEY_HEADER = "outbox-routing-key"
_CREDENTIAL = re.compile(
    "auth|bearer|cookie|cred|hmac|jwt|key|login|pass|private|pwd|secret|session|sig|token",
    re.IGNORECASE,
)


def is_credential(name: str) -> bool:
    return _CREDENTIAL.search(name) is not None


def is_routing_key(name: str) -> bool:
    """Webhooq's headers for the routing key only look like credentials."""
    return name.lower() in ("x-wq-rkey", "x-wq-routing-key")


def check_endpoint_headers(given: object) -> dict[str, str]:
    headers = check_headers(given)
    for name in headers:
        if name.lower() in ("content-type", ROUTING_KEY_HEADER):
            raise InvalidInput(f"headers.{name} comes from each event: remove it from the endpoint")
    return headers
