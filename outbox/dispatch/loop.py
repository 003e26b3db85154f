"""One poller at work, until its lease is lost or its worker stops.

Routing, claiming, settling and upkeep each have a thread, so none waits for another.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pymongo.errors import PyMongoError

from outbox.dispatch import pacing
from outbox.dispatch.claim_pass import claim_ready, find_ready
from outbox.dispatch.context import Context, DispatchState
from outbox.dispatch.result import Publisher
from outbox.dispatch.route_pass import route_pending
from outbox.dispatch.settle import settle
from outbox.dispatch.tenant_turns import Partition
from outbox.dispatch.upkeep import Upkeep
from outbox.dispatch.watcher import BUSY_EVENTS, Watcher
from outbox.errors import FormatError
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.model.names import EVERY_TENANT
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity, WorkerRow

log = logging.getLogger(__name__)

_RETRY_WAIT = (0.1, 2.0)
# The search for ready deliveries takes at most this share of the claiming thread's time.
_SEARCH_SHARE = 20
# A poller stays watchful for this long after it last saw work.
_ACTIVE_FOR = 1.0
# An event that was sent at once, and is not finished by then, is marked ROUTED.
_MARK_AFTER = 1.0


class PollLoop:
    """`stays` is asked each tick, with the live workers, whether this poller should go on."""

    def __init__(
        self,
        store: Store,
        publisher: Publisher,
        settings: Settings,
        node: str,
        partition: Partition,
        lease_lost: Callable[[], bool] = lambda: False,
        stays: Callable[[list[WorkerRow]], bool] = lambda workers: True,
    ) -> None:
        self._state = state = DispatchState(store, Capacity(), partition)
        # An endpoint in use is read anew each tick, a little before it would be too old.
        max_age = 1.5 * settings.poll_interval
        self._context = Context(
            store, publisher, store.clock, settings, state, lease_lost, max_age, is_shared=True
        )
        self._store, self._settings, self._node, self._stays = store, settings, node, stays
        self._ended = threading.Event()
        self._route, self._claim, self._settle = (threading.Event() for _ in range(3))
        self._watcher = Watcher(store, partition, self._route, self._ended, self._note_foreign)
        self._polling = Outage(log, "poll")
        self._fatal: FormatError | None = None
        self._is_ready = False
        self._next_tick = self._next_search = self._next_query = 0.0
        self._active_until = self._lines_moving_until = 0.0
        self._route_look = self._claim_look = self._settle_look = pacing.QUICKEST

    def end(self) -> None:
        """Call it from any thread. The passes under way are finished first."""
        for event in (self._ended, self._route, self._claim, self._settle):
            event.set()

    def serve(self) -> None:
        self._start("watch", self._watcher.run)
        routing = self._start(
            "route", self._repeat, self._route_round, self._route, Outage(log, "route new events")
        )
        if self._state.partition.slot == 0:
            outage = Outage(log, "settle finished deliveries")
            self._start("settle", self._repeat, self._settle_round, self._settle, outage)
            self._start(
                "upkeep", Upkeep(self._store, self._settings, self._polling).run, self._ended
            )
        try:
            self._repeat(self._claim_round, self._claim, self._polling)
        finally:
            self.end()
            routing.join()  # It claims too, so the lease must outlast its pass.
        if self._fatal:
            raise self._fatal
        if not self._context.lease_lost():
            with suppress(PyMongoError):
                self._state.late_marks.write(after=0)

    def _start(self, name: str, job: Callable[..., None], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=job, args=arguments, name=f"outbox-{name}", daemon=True)
        thread.start()
        return thread

    def _repeat(self, round_: Callable[[], float], wake: threading.Event, outage: Outage) -> None:
        """`round_` returns how long there is nothing to do, unless `wake` is set."""
        while not self._ended.is_set() and not self._context.lease_lost():
            wake.clear()
            try:
                wait = round_()
                outage.ended()
            except FormatError as error:
                self._fatal = error
                self.end()
            except Exception as error:
                outage.failed(error)
                with suppress(PyMongoError):
                    self._store.schema.mend_after(error)
                self._ended.wait(backoff(outage.failures, *_RETRY_WAIT))
            else:
                if wait > 0 and not self._ended.is_set():
                    wake.wait(wait)

    def _route_round(self) -> float:
        mark_after = min(_MARK_AFTER, self._settings.claim_timeout / 10)
        return min(self._route_new_events(), self._state.late_marks.write(mark_after))

    def _route_new_events(self) -> float:
        if not self._is_ready:
            return self._settings.poll_interval
        announced = self._watcher.take()
        if announced is None or time.monotonic() >= self._next_query:
            announced = []
        elif not announced:
            return self._next_query - time.monotonic()
        next_query, self._next_query = self._next_query, 0.0  # An error leaves a query due.
        result = route_pending(self._context, announced)
        if result.events >= BUSY_EVENTS:
            self._watcher.pause()
        if result.events and not self._stay_active():
            self._claim.set()
            self._settle.set()
        if result.waiting:
            self._claim.set()
        if result.more:
            return 0
        self._route_look = pacing.next_look(self._route_look, found_work=result.events > 0)
        if self._watcher.paused or self._state.tenant_turns.resting:
            next_query = time.monotonic() + self._route_look
        elif not announced:
            next_query = time.monotonic() + self._settings.poll_interval
        self._next_query = next_query
        return self._next_query - time.monotonic()

    def _claim_round(self) -> float:
        store, settings, state = self._store, self._settings, self._state
        if tick := time.monotonic() >= self._next_tick:
            self._begin_tick()
            if self._ended.is_set():
                return 0
        search = tick or time.monotonic() >= self._next_search
        now = store.clock.now()
        _, cut_short = store.overlap(
            lambda: state.budget.recount(store, settings, state.endpoints, now, whole=tick),
            self._search if search else None,
        )
        if not self._is_ready:
            self._is_ready = True
            self._route.set()
        result = claim_ready(self._context)
        if tick:
            store.workers.note_pulse("poll", self._node, store.clock.now())
        if state.budget.outstanding and not self._stay_active():
            self._settle.set()
        if result.ordered:
            self._settle_look, self._lines_moving_until = pacing.QUICKEST, self._active_until
            self._settle.set()
        if self._back_off_from_broker(bool(result.failed)) or result.more or cut_short:
            return 0
        self._claim_look = pacing.next_look(self._claim_look, found_work=result.claimed > 0)
        # Only the first poller settles, so the others must search for the heads that it promotes.
        searches = state.partition.slot > 0 and time.monotonic() < self._lines_moving_until
        return pacing.claim_wait(
            time.monotonic(),
            self._next_tick,
            state.endpoint_turns.resting.values(),
            self._claim_look,
            waits_for_workers=searches or state.endpoint_turns.wait_for_workers(),
            is_active=time.monotonic() < self._active_until,
        )

    def _begin_tick(self) -> None:
        store = self._store
        store.schema.check_format()
        workers = store.workers.alive(store.clock.now())
        self._state.budget.capacity = Capacity.of(workers)
        self._state.endpoints.keep_warm()
        self._next_tick = time.monotonic() + self._settings.poll_interval
        if not self._stays(workers):
            self.end()

    def _search(self) -> bool:
        began = time.monotonic()
        cut_short = find_ready(self._context)
        pause = min(_SEARCH_SHARE * (time.monotonic() - began), self._settings.poll_interval)
        self._next_search = 0 if cut_short else time.monotonic() + pause
        return cut_short

    def _back_off_from_broker(self, just_failed: bool) -> bool:
        outlet = self._state.outlet
        if not just_failed or outlet.failing_since is None:
            return False
        if time.monotonic() - outlet.failing_since > self._settings.lease_time / 2:
            log.warning("stepping down, in case another node can reach the broker")
            self.end()
        self._ended.wait(backoff(outlet.outage.failures, *_RETRY_WAIT))
        return True

    def _settle_round(self) -> float:
        store, settings = self._store, self._settings
        if not self._is_ready:
            return settings.poll_interval
        limit = 2 * settings.batch_size
        settled = settle(store, store.clock.now(), limit)
        if settled.deliveries:
            self._stay_active()
        if settled.promoted:
            self._next_search, self._lines_moving_until = 0, self._active_until
            self._claim.set()
        if settled.deliveries == limit:
            return 0
        self._settle_look = pacing.next_look(self._settle_look, found_work=settled.promoted > 0)
        return pacing.settle_wait(
            settings.poll_interval,
            self._settle_look,
            lines_moving=time.monotonic() < self._lines_moving_until,
            is_active=time.monotonic() < self._active_until,
        )

    def _note_foreign(self) -> None:
        """Another poller's event may bring a delivery for an endpoint that serves every tenant."""
        if self._state.partition.owns(EVERY_TENANT) and not self._stay_active():
            self._claim.set()

    def _stay_active(self) -> bool:
        """Returns whether the poller was active already."""
        now = time.monotonic()
        was_active, self._active_until = now < self._active_until, now + _ACTIVE_FOR
        return was_active
