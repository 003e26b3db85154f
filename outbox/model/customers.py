"""An event that a customer's token publishes has its id and its ordering key to itself.

The first event under an id wins, and the first of an ordering key holds up the rest. If a customer
shared them with the application, a guessed `order-124` could drop or delay the real event.
"""

from collections.abc import Mapping

from outbox.model.event import Event
from outbox.model.fields import with_prefix
from outbox.model.headers import MESSAGE_ID
from outbox.model.names import DEFAULT_TENANT, SOURCE_ID_PREFIX

# No source's name has a "~", so no source's event has an id that starts so.
CUSTOMER_PREFIX = f"{SOURCE_ID_PREFIX}~"

_HEADERS_OF_THE_MESSAGE = (MESSAGE_ID, "content-encoding", "traceparent", "tracestate")


def is_customer(tenant: str, by_token: bool) -> bool:
    """The tokens of the tenant `default` are the deployment's own. Any other is a customer's."""
    return by_token and tenant != DEFAULT_TENANT


def key_for_brokers(event: Event) -> str | None:
    """Return the ordering key by which Kafka and SQS group the event with others."""
    if event.ordering_key is None or not is_customer(event.tenant, event.by_tenant):
        return event.ordering_key
    return f"{CUSTOMER_PREFIX}{event.tenant}:{event.ordering_key}"


def headers_for_staff(event: Event) -> Mapping[str, str]:
    """Rename a customer's headers, so that none passes for one that the staff's gateway sets."""
    if not is_customer(event.tenant, event.by_tenant):
        return event.headers
    return {
        name if name.lower() in _HEADERS_OF_THE_MESSAGE else f"outbox-customer-{name}": value
        for name, value in event.headers.items()
    }


def customers_id(given: str) -> str:
    """Return the eventId for an id that a customer gave, or that a customer got as an answer."""
    return given if given.startswith(CUSTOMER_PREFIX) else with_prefix(CUSTOMER_PREFIX, given)
