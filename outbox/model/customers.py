"""An event that a customer's token publishes has its id and its ordering key to itself.

The first event under an id wins, and the first of an ordering key holds up the rest. If a customer
shared them with the application, a guessed `order-124` could drop or delay the real event.
"""

from outbox.model.event import Event
from outbox.model.fields import with_prefix
from outbox.model.names import DEFAULT_TENANT, SOURCE_ID_PREFIX

# No source's name has a "~", so no source's event has an id that starts so.
CUSTOMER_PREFIX = f"{SOURCE_ID_PREFIX}~"


def is_customer(tenant: str, by_token: bool) -> bool:
    """The tokens of the tenant `default` are the deployment's own. Any other is a customer's."""
    return by_token and tenant != DEFAULT_TENANT


def key_for_brokers(event: Event) -> str | None:
    """Return the ordering key by which Kafka and SQS group the event with others."""
    if event.ordering_key is None or not is_customer(event.tenant, event.by_tenant):
        return event.ordering_key
    return f"{CUSTOMER_PREFIX}{event.tenant}:{event.ordering_key}"


def customers_id(given: str) -> str:
    """Return the eventId for an id that a customer gave, or that a customer got as an answer."""
    return given if given.startswith(CUSTOMER_PREFIX) else with_prefix(CUSTOMER_PREFIX, given)
