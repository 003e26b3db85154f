"""Assertions on published events."""

import json
from collections.abc import Iterable
from typing import Any

from outbox.errors import InvalidEvent
from outbox.manage import Admin
from outbox.model.event import Event
from outbox.model.payload import to_json
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.routing import topic_matches
from outbox.settings import Settings
from outbox.store import Store
from outbox.testing.database import AnyDatabase, opened, stored_events
from outbox.testing.matching import read_expected, wrong_count


def published(
    db: AnyDatabase, pattern: str = "#", *, collection_prefix: str | None = None, **expected: Any
) -> list[Event]:
    """List the committed events whose routing key matches the topic `pattern`, oldest first.

    `expected` narrows them by any field of `Event`, by `payload`, which is compared as JSON, or by
    `payload_contains`, which names only some of its fields.
    """
    expected = read_expected(expected, Event, "payload", "payload_contains")
    with opened(db, collection_prefix=collection_prefix) as (store, settings):
        events = [
            event
            for event in stored_events(store, settings)
            if event.exchange != TASKS_EXCHANGE and topic_matches(pattern, event.routing_key)
        ]
        assert_schemas_hold(store, settings, events)
    return [e for e in events if all(_has(e, name, value) for name, value in expected.items())]


def assert_published(
    db: AnyDatabase,
    pattern: str,
    *,
    count: int = 1,
    collection_prefix: str | None = None,
    **expected: Any,
) -> list[Event]:
    """Assert that exactly `count` events match, as for `published`, and return them."""
    __tracebackhide__ = True
    found = published(db, pattern, collection_prefix=collection_prefix, **expected)
    if len(found) != count:
        events = published(db, collection_prefix=collection_prefix)
        held = [f"{e.routing_key} {e.event_id} {e.body[:200]!r}" for e in events]
        raise AssertionError(wrong_count(f"{count} of {pattern!r}", expected, len(found), held))
    return found


def assert_not_published(db: AnyDatabase, pattern: str = "#", **expected: Any) -> None:
    __tracebackhide__ = True
    assert_published(db, pattern, count=0, **expected)


def assert_schemas_hold(store: Store, settings: Settings, events: Iterable[Event]) -> None:
    """`events` is read only if the catalogue has a type."""
    __tracebackhide__ = True
    if not store.event_types.keys():
        return
    catalogue = Admin.from_store(store, settings).event_types
    for event in events:
        if event.exchange != TASKS_EXCHANGE:
            try:
                catalogue.check(event.routing_key, event.body)
            except InvalidEvent as error:
                raise AssertionError(f"the event {event.event_id} is invalid: {error}") from None


def _has(event: Event, name: str, value: Any) -> bool:
    if not name.startswith("payload"):
        return bool(getattr(event, name) == value)
    if name == "payload" and (isinstance(value, str | bytes) or value is None):
        return event.body == (value.encode() if isinstance(value, str) else value or b"")
    wanted = json.loads(to_json(value, name))
    try:
        found = json.loads(event.body)
    except ValueError:
        return False
    return bool(found == wanted) if name == "payload" else _contains(found, wanted)


def _contains(found: Any, wanted: Any) -> bool:
    """An object at any depth may have more fields than are wanted, but a list no more items."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        return all(name in found and _contains(found[name], wanted[name]) for name in wanted)
    if isinstance(wanted, list) and isinstance(found, list):
        return len(found) == len(wanted) and all(map(_contains, found, wanted))
    return bool(found == wanted)
