"""Chores that nothing urgent waits for. Each does one bounded batch, and says if there is more."""

from collections.abc import Callable
from datetime import datetime, timedelta

from outbox.dispatch import notices
from outbox.model.delivery import new_token
from outbox.model.event import is_pending
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.events.states import EventClaim

_BATCH = 100


def correct_statuses(store: Store, settings: Settings, now: datetime) -> bool:
    """No claim would ever find an event whose status is mistyped."""
    documents = store.event_queries.with_odd_status(_BATCH)
    for document in documents:
        error = f'status is {document["status"]!r:.100}: give "PENDING", or leave it out'
        problem = None if is_pending(document["status"]) else storable(error)
        store.events.respell_or_fail_if_odd(
            document["_id"], problem, EventClaim(new_token(now), now, now)
        )
    return len(documents) == _BATCH


def expire_deliveries(store: Store, settings: Settings, now: datetime) -> bool:
    return store.deliveries.fail_if_too_late(now, settings.batch_size) == settings.batch_size


def announce_disabled_endpoints(store: Store, settings: Settings, now: datetime) -> bool:
    disabled = store.circuits.unannounced(_BATCH)
    store.events.publish_notices([notices.endpoint_disabled(*entry) for entry in disabled], now)
    for endpoint, announcement in disabled:
        store.circuits.mark_announced(endpoint.id, announcement)
    return len(disabled) == _BATCH


def remove_finished(store: Store, settings: Settings, now: datetime) -> bool:
    cutoff = now - timedelta(seconds=settings.retention)
    events = store.retention.remove_events(cutoff, now, _BATCH)
    return _BATCH in (events, store.retention.remove_orphans(cutoff, _BATCH))


CHORES: tuple[Callable[[Store, Settings, datetime], bool], ...] = (
    correct_statuses,
    expire_deliveries,
    announce_disabled_endpoints,
    remove_finished,
)
