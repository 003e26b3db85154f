"""Chores that nothing urgent waits for. Each does one bounded batch, and says if there is more."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from outbox.dispatch import notices
from outbox.dispatch.backfill import advance_backfills
from outbox.logs import Outage
from outbox.model.delivery import new_token
from outbox.model.event import is_pending
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.events.states import EventClaim
from outbox.store.shards import EVERYTHING, Partition
from outbox.threads import start_thread

log = logging.getLogger(__name__)

Chore = Callable[[Store, Settings, datetime], bool]

_BATCH = 100
_REMOVAL_BATCH = 1000  # With smaller batches, removal falls behind a busy poller.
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


def expire_deliveries(store: Store, settings: Settings, now: datetime, own: Partition) -> bool:
    return store.deliveries.fail_if_too_late(now, settings.batch_size, own) == settings.batch_size


def remove_finished(
    store: Store, settings: Settings, now: datetime, own: Partition = EVERYTHING
) -> bool:
    remove, cutoff = store.retention.remove_events, now - timedelta(seconds=settings.retention)
    more = remove(cutoff, now, _REMOVAL_BATCH, own)
    if settings.failed_retention is not None:
        failed_before = now - timedelta(seconds=settings.failed_retention)
        more |= remove(failed_before, now, _REMOVAL_BATCH, own, dead_letters=True)
    is_last = own.slot == own.of - 1
    return more or (is_last and store.retention.remove_without_event(cutoff, _REMOVAL_BATCH) > 0)


def sample_backlog(store: Store, settings: Settings, now: datetime) -> bool:
    store.stats.sample(now)
    return False


def chores_of(own: Partition) -> list[Chore]:
    """What one poller does each tick. Chores that no partition divides are dealt out in turn."""
    undivided: list[Chore] = [
        sample_backlog,
        correct_statuses,
        notices.announce_failed_events,
        notices.announce_circuit_changes,
        notices.announce_disabled_endpoints,
        advance_backfills,
    ]
    return [partial(expire_deliveries, own=own), *undivided[own.slot :: own.of]]


def run_chores(
    store: Store, settings: Settings, own: Partition, polling: Outage, ended: threading.Event
) -> None:
    """Run the chores. Backfills get their own thread, as a customer's filter may take very long."""
    run, each_tick = partial(_run_in_turn, store, settings, polling, ended), chores_of(own)
    if advance_backfills in each_tick:
        each_tick.remove(advance_backfills)
        start_thread("outbox-backfill", run, "advance the backfills", [advance_backfills], [])
    run("do the upkeep", each_tick, [partial(remove_finished, own=own)])


def _run_in_turn(
    store: Store,
    settings: Settings,
    polling: Outage,
    ended: threading.Event,
    activity: str,
    each_tick: list[Chore],
    sweep: list[Chore],
) -> None:
    """While `polling` fails too, a chore's failure is not worth its own line in the log."""
    outage = Outage(log, activity)
    chores: list[Chore] = []
    next_tick, ticks, failed = 0.0, 0, False
    while not ended.is_set():
        if time.monotonic() >= next_tick:
            next_tick = time.monotonic() + settings.poll_interval
            sweeps, ticks = ticks % _TICKS_BETWEEN_SWEEPS == 0, ticks + 1
            # Those that wait stay in front, or a slow one could starve them.
            chores += [one for one in each_tick + sweep * sweeps if one not in chores]
            if sweeps:
                if not failed:
                    outage.ended()
                failed = False
        try:  # A chore that raises drops out until it is due again.
            if chores and (chore := chores.pop(0))(store, settings, store.clock.now()):
                chores.append(chore)
        except Exception as error:
            failed = True
            if not ended.is_set() and not polling.failures:
                outage.failed(error)
        if not chores:
            ended.wait(next_tick - time.monotonic())
