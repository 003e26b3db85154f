"""What an endpoint's own headers may be, and which of them are credentials."""

import re

from outbox.errors import InvalidInput
from outbox.model.headers import check_headers

ROUTING_KEY_HEADER = "outbox-routing-key"
WEBHOOQ_KEY_HEADERS = ("x-wq-rkey", "x-wq-routing-key")  # They only look like credentials.
_CREDENTIAL = re.compile(
    "auth|bearer|cookie|cred|hmac|jwt|key|login|pass|private|pwd|secret|session|sig|token",
    re.IGNORECASE,
)


def is_credential(name: str) -> bool:
    return _CREDENTIAL.search(name) is not None


def check_endpoint_headers(given: object) -> dict[str, str]:
    headers = check_headers(given)
    for name in headers:
        if name.lower() in ("content-type", ROUTING_KEY_HEADER):
            raise InvalidInput(f"headers.{name} comes from each event: remove it from the endpoint")
    return headers
