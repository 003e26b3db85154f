"""Chores that nothing urgent waits for. Each does one bounded batch, and says if there is more."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta

from outbox.dispatch import notices
from outbox.dispatch.backfill import advance_backfills
from outbox.logs import Outage
from outbox.model.delivery import new_token
from outbox.model.event import is_pending
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.events.states import EventClaim

log = logging.getLogger(__name__)

Chore = Callable[[Store, Settings, datetime], bool]

_BATCH = 100
# One thread removes what all pollers route. With smaller batches it falls behind a busy outbox.
_REMOVAL_BATCH = 1000
_TICKS_BETWEEN_SWEEPS = 5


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


def remove_finished(store: Store, settings: Settings, now: datetime) -> bool:
    retention, cutoff = store.retention, now - timedelta(seconds=settings.retention)
    more = retention.remove_events(cutoff, now, _REMOVAL_BATCH)
    if settings.failed_retention is not None:
        failed_before = now - timedelta(seconds=settings.failed_retention)
        more |= retention.remove_events(failed_before, now, _REMOVAL_BATCH, dead_letters=True)
    return more or retention.remove_without_event(cutoff, _REMOVAL_BATCH) > 0


CHORES: tuple[Chore, ...] = (
    correct_statuses,
    expire_deliveries,
    notices.announce_failed_events,
    notices.announce_circuit_changes,
    notices.announce_disabled_endpoints,
    advance_backfills,
    remove_finished,
)


class Upkeep:
    """Runs the chores in turn. While `polling` fails too, a failure is not worth its own line."""

    def __init__(self, store: Store, settings: Settings, polling: Outage) -> None:
        self._store, self._settings, self._polling = store, settings, polling

    def run(self, ended: threading.Event) -> None:
        store, settings = self._store, self._settings
        outage = Outage(log, "do the upkeep")
        chores: list[Chore] = []
        next_tick, ticks, failed = 0.0, 0, False
        while not ended.is_set():
            try:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + settings.poll_interval
                    sweeps, ticks = ticks % _TICKS_BETWEEN_SWEEPS == 0, ticks + 1
                    due = [chore for chore in CHORES if sweeps or chore is not remove_finished]
                    # Those that wait stay in front, or a slow one could starve them.
                    chores += [chore for chore in due if chore not in chores]
                    if sweeps:
                        if not failed:
                            outage.ended()
                        failed = False
                    store.stats.sample(store.clock.now())
                if chores:  # One that raises drops out until it is due again.
                    chore = chores.pop(0)
                    if chore(store, settings, store.clock.now()):
                        chores.append(chore)
            except Exception as error:
                failed = True
                if not ended.is_set() and not self._polling.failures:
                    outage.failed(error)
            if not chores:
                ended.wait(next_tick - time.monotonic())
