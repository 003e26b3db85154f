"""Finds the events that a handler missed only because they belong to another tenant."""

from collections.abc import Iterable, Sequence

from outbox.handlers import Handler
from outbox.model.names import EVERY_TENANT
from outbox.routing import topic_matches
from outbox.store.events.unrouted import Unrouted


def missed_by_tenant(handlers: Iterable[Handler], events: Sequence[Unrouted]) -> dict[str, str]:
    """Return a warning for each such handler, by its key."""
    return {
        handler.key: (
            f"the handler {handler.name!r} gets only the events of the tenant {handler.tenant!r}, "
            f"so {event.routing_key!r} of the tenant {event.tenant!r} ended UNROUTED: declare it "
            'with tenant="*" to get those of every tenant'
        )
        for handler in handlers
        for event in events
        if handler.tenant not in (EVERY_TENANT, event.tenant)
        and handler.exchange == event.exchange
        and any(topic_matches(key, event.routing_key) for key in handler.keys)
    }
