"""Checks a test's events against the schemas in the catalogue of event types."""

from collections.abc import Iterable

from outbox.errors import InvalidEvent
from outbox.manage import Admin
from outbox.model.event import Event
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.settings import Settings
from outbox.store import Store


def assert_schemas_hold(store: Store, settings: Settings, events: Iterable[Event]) -> None:
    """`events` is read only if the catalogue has a type."""
    __tracebackhide__ = True
    catalogue = Admin.from_store(store, settings).event_types
    if not catalogue.list(limit=1).items:
        return
    for event in events:
        if event.exchange != TASKS_EXCHANGE:
            try:
                catalogue.check(event.routing_key, event.body)
            except InvalidEvent as error:
                raise AssertionError(f"the event {event.event_id} is invalid: {error}") from None
