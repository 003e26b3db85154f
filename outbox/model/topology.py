"""Exchanges and bindings."""

from dataclasses import dataclass, field
from enum import StrEnum

from outbox.errors import InvalidInput
from outbox.model.names import DEFAULT_EXCHANGE, SYSTEM_EXCHANGE

MAX_BINDING_KEY = 255


class ExchangeType(StrEnum):
    DIRECT = "direct"
    TOPIC = "topic"
    FANOUT = "fanout"


# Every tenant has these, without a stored document.
BUILT_IN_EXCHANGES = {DEFAULT_EXCHANGE: ExchangeType.TOPIC, SYSTEM_EXCHANGE: ExchangeType.TOPIC}


@dataclass(frozen=True, slots=True)
class Binding:
    """From the exchange `source` to one of an endpoint (by id) and an exchange (by name)."""

    source: str
    key: str
    endpoint: str | None = None
    exchange: str | None = None
    # A binding that a portal made passes only these routing keys, the catalogued ones.
    only: frozenset[str] | None = field(default=None, compare=False, repr=False)
    declared: bool = field(default=False, compare=False, repr=False)  # `@handler` made it.
    # Its endpoint passes over the events that a customer's token published.
    own_events_only: bool = field(default=False, compare=False, repr=False)
    # What passes a token's binding between exchanges goes on only to its tenant's own endpoints.
    by_token: bool = field(default=False, compare=False, repr=False)
    to_tenant: bool = field(default=False, compare=False, repr=False)


def check_binding_key(key: object) -> str:
    if not isinstance(key, str) or not key.isprintable() or len(key.encode()) > MAX_BINDING_KEY:
        raise InvalidInput(
            f"the binding key {key!r:.200} must be printable text of at most "
            f"{MAX_BINDING_KEY} bytes"
        )
    return key
