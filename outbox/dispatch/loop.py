"""One term as leader: dispatch and settle until the lease is lost or the worker stops."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pymongo.errors import PyMongoError

from outbox.dispatch.dispatch import DispatchState, dispatch
from outbox.dispatch.result import DispatchResult, Publisher
from outbox.dispatch.settle import settle
from outbox.dispatch.upkeep import CHORES
from outbox.dispatch.watcher import BUSY_EVENTS, Watcher
from outbox.errors import FormatError
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity

log = logging.getLogger(__name__)

# Workers do not tell the leader when they finish. While claims are open it looks, this often.
_QUICKEST, _SLOWEST = 0.005, 0.1
_SETTLE_INTERVAL = 0.1
# In between, a pass that an insert has caused deals with new events alone.
_FULL_PASS_INTERVAL = 0.5
_RETRY_WAIT = (0.1, 2.0)


class PollLoop:
    def __init__(self, store: Store, publisher: Publisher, settings: Settings, node: str) -> None:
        self._store = store
        self._publisher = publisher
        self._settings = settings
        self._node = node
        self._state = DispatchState(Capacity())
        self._wake = threading.Event()
        self._ended = threading.Event()
        self._watcher = Watcher(store, self._wake, self._ended)
        self._database = Outage(log, "poll")
        self._broker = Outage(log, "publish to the broker")
        self._wait = _QUICKEST
        self._next_tick = self._next_settle = self._next_full_pass = 0.0
        self._lines_moving = False

    def end(self) -> None:
        """From any thread. The pass under way is finished first."""
        self._ended.set()
        self._wake.set()

    def serve(self, lease_lost: Callable[[], bool]) -> None:
        for name, job in (("watch", self._watcher.run), ("upkeep", self._keep_house)):
            threading.Thread(target=job, name=f"outbox-{name}", daemon=True).start()
        try:
            while not self._ended.is_set() and not lease_lost():
                woken = self._wake.is_set()
                self._wake.clear()
                publish_failures = self._broker.failures
                try:
                    wait = self._round(woken, lease_lost)
                    self._database.ended()
                except FormatError:
                    raise
                except Exception as error:
                    self._database.failed(error)
                    with suppress(PyMongoError):
                        self._store.schema.mend_after(error)
                    self._ended.wait(backoff(self._database.failures, *_RETRY_WAIT))
                    continue
                if self._broker.failures > publish_failures:
                    if self._broker.duration > self._settings.lease_time:
                        log.warning("stepping down, in case another node can reach the broker")
                        return
                    self._ended.wait(backoff(self._broker.failures, *_RETRY_WAIT))
                elif wait > 0 and not self._ended.is_set():
                    self._wake.wait(wait)
        finally:
            self._ended.set()

    def _round(self, woken: bool, lease_lost: Callable[[], bool]) -> float:
        """Returns how long there is nothing to do, unless an event arrives."""
        store, settings = self._store, self._settings
        if tick := time.monotonic() >= self._next_tick:
            store.schema.check_format()
            self._state.capacity = store.workers.capacity(store.clock.now())
            self._next_tick = time.monotonic() + settings.poll_interval
        only_new = woken and not tick and time.monotonic() < self._next_full_pass
        if not only_new:
            self._next_full_pass = time.monotonic() + _FULL_PASS_INTERVAL
        result = dispatch(
            store,
            self._publisher,
            store.clock,
            settings,
            self._state,
            only_new=only_new,
            lease_lost=lease_lost,
        )
        self._note(result)
        if tick:
            store.workers.note_pulse("poll", self._node, store.clock.now())
        settled_more = self._settle(result)
        if result.more or settled_more:
            self._next_full_pass = 0
            return 0
        if result.claimed or result.events:
            self._wait = _QUICKEST
        else:
            self._wait = min(self._wait * 2, _SLOWEST)
        now = time.monotonic()
        times = [self._next_tick, *self._state.throttle.resting.values()]
        waiting_for_workers = self._state.throttle.backlogged or self._lines_moving
        if self._watcher.paused or (result.outstanding and waiting_for_workers):
            times.append(now + self._wait)
        elif result.outstanding or self._next_settle > now:
            times.append(now + _SLOWEST)
        return min(times) - now

    def _note(self, result: DispatchResult) -> None:
        if result.events >= BUSY_EVENTS:
            self._watcher.pause()
        errors = [error for _, error in result.outcomes if error]
        if errors:
            self._broker.failed(errors[0])
        elif result.claimed:
            self._broker.ended()

    def _settle(self, result: DispatchResult) -> bool:
        """True if it left work that should be taken up at once."""
        self._lines_moving |= result.ordered
        if not self._lines_moving and time.monotonic() < self._next_settle:
            return False
        limit = 2 * self._settings.batch_size
        settled = settle(self._store, self._store.clock.now(), limit)
        if settled.promoted:
            self._lines_moving = True
        elif not result.outstanding:
            self._lines_moving = False
        if 0 < settled.deliveries < limit or result.outstanding:
            self._next_settle = time.monotonic() + _SETTLE_INTERVAL
        if settled.deliveries == limit:
            self._next_settle = 0
        return settled.promoted > 0 or settled.deliveries == limit

    def _keep_house(self) -> None:
        store, settings = self._store, self._settings
        outage = Outage(log, "do the upkeep")
        chores = list(CHORES)
        next_tick = 0.0
        failed = False
        while not self._ended.is_set():
            try:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + settings.poll_interval
                    # Those that wait stay in front, or a slow one could starve them.
                    chores += [chore for chore in CHORES if chore not in chores]
                    if not failed:
                        outage.ended()
                    failed = False
                    store.stats.sample(store.clock.now())
                if chores:  # one that raises drops out until the next tick, and the others go on
                    chore = chores.pop(0)
                    if chore(store, settings, store.clock.now()):
                        chores.append(chore)
            except Exception as error:
                failed = True
                if not self._ended.is_set() and not self._database.failures:
                    outage.failed(error)
            if not chores:
                self._ended.wait(next_tick - time.monotonic())
