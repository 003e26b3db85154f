"""Chores that nothing urgent waits for. Each does one bounded batch, and says if there is more."""

from collections.abc import Callable
from datetime import datetime, timedelta

from outbox.dispatch import notices
from outbox.model.delivery import new_token
from outbox.model.event import is_pending
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store

_BATCH = 100


def correct_statuses(store: Store, settings: Settings, now: datetime) -> bool:
    """No claim would ever find an event whose status is mistyped."""
    documents = store.events.with_odd_status(_BATCH)
    for document in documents:
        if is_pending(document["status"]):
            store.events.respell_pending(document)
        else:
            error = f'status is {document["status"]!r:.100}: give "PENDING", or leave it out'
            store.events.reject_status(document, storable(error), new_token(now), now)
    return len(documents) == _BATCH


def expire_deliveries(store: Store, settings: Settings, now: datetime) -> bool:
    return store.deliveries.expire(now, settings.batch_size) == settings.batch_size


def announce_disabled_endpoints(store: Store, settings: Settings, now: datetime) -> bool:
    disabled = store.endpoints.unannounced(_BATCH)
    store.settling.publish_notices([notices.endpoint_disabled(*entry) for entry in disabled], now)
    for endpoint, announcement in disabled:
        store.endpoints.mark_announced(endpoint.id, announcement)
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
