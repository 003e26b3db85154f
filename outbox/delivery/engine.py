"""Carries claims through start, send and record, thousands at a time, on one event loop.

Starts and records are each written by one call at a time, which takes all that has gathered
during the last. Jobs that were started together wait a moment to be recorded together. So a lone
claim never waits, and a crowd shares its writes.

A transform is rendered and a batch is gathered before the start, so a delivery that has started is
on the wire. Until then it can be cancelled, and a pause or an erasure still stops it.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Protocol, TypeVar

from outbox.delivery.by_shard import ByShard
from outbox.delivery.decide import decide
from outbox.delivery.recording import record, report
from outbox.delivery.room import Room
from outbox.delivery.senders import Senders
from outbox.delivery.starting import start, start_rendered
from outbox.handlers import Handler
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.model.delivery import Claim, new_token
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.job import Job, Report
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.threads import DaemonThreads, LoopThread

log = logging.getLogger(__name__)
T = TypeVar("T")
Send = Callable[[Job, Endpoint, Event], Awaitable[Reply | None]]

_MAX_BATCH = 500
_GATHER_SECONDS = 0.025
# Redis hands each idle worker one message of a crowd, and one worker the rest. So for this long
# after a crowd, a few claims wait for the next one instead of taking writes of their own.
_FEW, _CROWD, _NEXT_CROWD_SECONDS = 3, 16, 0.12
_RETRY_WAIT_SECONDS = (0.1, 2.0)
# After this long without a slot, or without an answer to a start, claims are better off elsewhere.
_FULL_SECONDS = 0.25
_UNANSWERED_SECONDS = 1.5
_CUT_OFF = Reply(Outcome.INTERRUPTED, "cut off by OUTBOX_SHUTDOWN_TIMEOUT")


class Observer(Protocol):
    """The engine calls these on its loop."""

    def received(self, claim: Claim) -> None:
        """The worker has taken the next delivery of a line, for which no message came."""

    def started(self, claims: Sequence[Claim]) -> None:
        """The worker has won the fenced start of these claims, each of which came in a message."""

    def finished(self, reports: Sequence[Report]) -> None: ...


class Engine:
    """The public methods are for other threads."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        worker: str,
        handlers: Mapping[str, Handler],
        observer: Observer,
        leaves_to_others: Callable[[Endpoint], bool] = lambda endpoint: False,
        send: Send | None = None,
    ) -> None:
        self._store = store
        self._settings = settings
        self._worker = worker
        self._observer = observer
        self._leaves_to_others = leaves_to_others
        self._waiting: deque[Claim] = deque()
        self._unwanted: deque[Claim] = deque()  # Another worker should take these.
        self._starting: list[Claim] = []
        self._starting_since: float | None = None
        self._expects_crowd_until = 0.0
        self._room = Room(settings)
        self._needed_slots = 1  # Nothing is started until this many are free.
        self._full_since: float | None = None
        # These hold room until they are recorded, by delivery id.
        self._active: dict[str, Job] = {}
        self._repeats: dict[str, list[Claim]] = {}  # These messages are for active deliveries.
        self._renders: set[asyncio.Task[None]] = set()
        self._rendered: list[Job] = []
        self._has_rendered = asyncio.Event()
        self._sends: set[asyncio.Task[None]] = set()
        self._ended: list[Job] = []
        self._can_start, self._can_record = asyncio.Event(), asyncio.Event()
        self._drained = asyncio.Event()
        self._gathering: asyncio.TimerHandle | None = None
        self._stopping = False
        self._outage = Outage(log, "store the progress of deliveries")
        self._threads = DaemonThreads("outbox-store")
        self._by_shard = ByShard(store.shards, self._persist)
        self._thread = LoopThread("outbox-deliver")
        self._thread.submit(self._open(handlers, send)).result()

    def submit(self, claim: Claim) -> None:
        """Call `wake` after the last of the claims that came together."""
        self._waiting.append(claim)

    def wake(self) -> None:
        with suppress(RuntimeError):  # The engine has stopped, and has handed back its claims.
            self._thread.loop.call_soon_threadsafe(self._can_start.set)

    def excess(self) -> int:
        """How many submitted claims have no slot yet."""
        return max(0, len(self._waiting) + len(self._starting) - self._room.free_slots())

    def is_stuck(self) -> bool:
        """Whether a message that came now would have to wait: for a slot, or for MongoDB."""
        is_full = _has_lasted(self._full_since, _FULL_SECONDS)
        return is_full or _has_lasted(self._starting_since, _UNANSWERED_SECONDS)

    def has_unwanted(self) -> bool:
        return bool(self._unwanted)

    def take_back(self, *, all_waiting: bool) -> list[Claim]:
        """Give up unstarted claims, for the caller to send to the broker again."""
        claims = _take_from(self._unwanted) + (_take_from(self._waiting) if all_waiting else [])
        if all_waiting and _has_lasted(self._starting_since, _UNANSWERED_SECONDS):
            # The start may yet succeed. Then the second message finds its claim taken.
            starting, self._starting = self._starting, []
            claims += starting
        return claims

    def active_claims(self) -> list[Claim]:
        return [job.claim for job in list(self._active.values())]

    def stop_sending(self) -> None:
        """Begin no further request or handler. Call `stop` next."""
        self._stopping = True

    def stop(self, timeout: float) -> None:
        """Hand back what was not sent, and give what is in flight `timeout` to finish."""
        self._thread.submit(self._close(timeout)).result()
        self._thread.stop()

    async def _open(self, handlers: Mapping[str, Handler], send: Send | None) -> None:
        self._senders = Senders(self._store, self._settings, self._worker, handlers, self._room)
        self._send_one = send or self._senders.send
        loops = (
            self._start_claims,
            self._start_all_rendered,
            self._record_outcomes,
            self._keep_alive,
        )
        self._loops = [asyncio.create_task(loop()) for loop in loops]

    async def _close(self, timeout: float) -> None:
        self._stopping = True
        self._drained.clear()  # Claims may have come since `stop_sending`.
        self._can_start.set()
        for render in self._renders:
            render.cancel()
        await self._wait_until_drained(timeout)
        for send in self._sends:
            send.cancel()
        if not await self._wait_until_drained(2 * self._settings.mongo_timeout):
            log.warning("stopping with claims still open: recovery will send them again")
        for loop in self._loops:
            loop.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._senders.close(), self._settings.mongo_timeout)

    async def _wait_until_drained(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._drained.wait(), timeout)
        return self._drained.is_set()

    async def _start_claims(self) -> None:
        while True:
            await self._can_start.wait()
            self._can_start.clear()
            while claims := self._next_claims():
                self._starting, self._starting_since = claims, time.monotonic()
                await self._by_shard.run(self._hand_back if self._stopping else self._start, claims)
                self._starting, self._starting_since = [], None
                if len(claims) >= _CROWD:
                    self._expects_crowd_until = time.monotonic() + _NEXT_CROWD_SECONDS
            if self._stopping and not self._active:
                self._drained.set()

    def _next_claims(self) -> list[Claim]:
        free = self._room.free_slots()
        if self._stopping:
            return _take_from(self._unwanted) + _take_from(self._waiting)
        if free < self._needed_slots:
            if self._waiting:
                self._full_since = self._full_since or time.monotonic()
            return []
        self._needed_slots, self._full_since = 1, None
        wait = self._expects_crowd_until - time.monotonic()
        if wait > 0 and 0 < len(self._waiting) <= _FEW:
            self._thread.loop.call_later(wait, self._can_start.set)
            return []
        claims: list[Claim] = []
        for claim in _take_from(self._waiting, min(free, _MAX_BATCH)):
            if claim.delivery_id in self._active:
                self._repeats.setdefault(claim.delivery_id, []).append(claim)
            else:
                claims.append(claim)
        return claims or (self._next_claims() if self._waiting else [])

    async def _start(self, claims: list[Claim]) -> None:
        store, settings = self._store, self._settings
        run_id = new_token(store.clock.estimate())
        room = self._room.free_slots()
        work = partial(start, store, settings, claims, run_id, self._worker)
        jobs, to_render, too_large, unwanted = await self._persist(
            partial(work, room=room, leaves_to_others=self._leaves_to_others)
        )
        self._admit(jobs + to_render)
        for job in to_render:
            self._renders.add(render := asyncio.create_task(self._senders.render(job)))
            render.add_done_callback(partial(self._on_rendered, job))
            if self._stopping:
                render.cancel()
        self._unwanted.extend(unwanted)
        if too_large:
            self._waiting.extendleft(claim for claim, _ in reversed(too_large))
            self._needed_slots = too_large[0][1]
        kept = [*(job.claim for job in to_render), *(claim for claim, _ in too_large), *unwanted]
        self._on_started(jobs, set(claims).difference(kept))

    def _on_rendered(self, job: Job, render: asyncio.Task[None]) -> None:
        self._renders.discard(render)
        self._rendered.append(job)
        self._has_rendered.set()

    async def _start_all_rendered(self) -> None:
        while True:
            await self._has_rendered.wait()
            self._has_rendered.clear()
            jobs, self._rendered = self._rendered, []
            await self._by_shard.run(self._start_rendered, jobs)

    async def _start_rendered(self, jobs: list[Job]) -> None:
        claims = [job.claim for job in jobs]
        if self._stopping:
            await self._hand_back(claims)
        else:
            run_id = new_token(self._store.clock.estimate())
            work = partial(start_rendered, self._store, self._settings, jobs, run_id, self._worker)
            self._on_started(await self._persist(work), set(claims))
        self._dismiss([job for job in jobs if not job.is_started])

    def _on_started(self, jobs: list[Job], tried: set[Claim]) -> None:
        if started := [job.claim for job in jobs]:
            self._observer.started(started)
        self._launch(jobs)
        if over := tried.difference(started):
            self._observer.finished([Report(claim, None, "its claim is over") for claim in over])

    def _admit(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._active[job.run.delivery_id] = job
            self._room.take(job)

    def _dismiss(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._active.pop(job.run.delivery_id, None)
            self._room.give_back(job)
            self._senders.dismiss(job)
            job.event = None  # Its body must leave memory along with its room.
            self._waiting.extend(self._repeats.pop(job.run.delivery_id, ()))
        self._can_start.set()

    def _launch(self, jobs: list[Job]) -> None:
        together: set[asyncio.Task[None]] = set()
        for job in jobs:
            send = asyncio.create_task(self._send(job))
            self._sends.add(send)
            together.add(send)
            send.add_done_callback(partial(self._sent, job, together))

    async def _hand_back(self, claims: list[Claim]) -> None:
        await self._persist(lambda: self._store.deliveries.release_if_unstarted(claims))
        self._observer.finished([Report(one, None, "handed back", due_in=0) for one in claims])

    async def _send(self, job: Job) -> None:
        began = time.monotonic()
        # After a long pause of this process the claim may be another's: then it must not send.
        if job.decision or job.reply or self._stopping or began >= job.safe_until:
            return
        if job.endpoint and job.event:
            job.reply = _CUT_OFF  # This stands if the attempt is cancelled.
            try:
                job.reply = await self._send_one(job, job.endpoint, job.event)
            finally:
                job.duration = job.duration or time.monotonic() - began

    def _sent(self, job: Job, together: set[asyncio.Task[None]], send: asyncio.Task[None]) -> None:
        self._sends.discard(send)
        together.discard(send)
        if job.reply and job.endpoint and not job.decision:
            job.decision = decide(job.run, job.reply, self._settings, job.endpoint.retry_schedule)
        self._ended.append(job)
        if not together:
            self._can_record.set()
        elif self._gathering is None:
            self._gathering = self._thread.loop.call_later(_GATHER_SECONDS, self._can_record.set)

    async def _record_outcomes(self) -> None:
        while True:
            await self._can_record.wait()
            self._can_record.clear()
            if self._gathering:
                self._gathering.cancel()
                self._gathering = None
            jobs, self._ended = self._ended[:_MAX_BATCH], self._ended[_MAX_BATCH:]
            if self._ended:
                self._can_record.set()
            await self._by_shard.run(self._record, jobs)

    async def _record(self, jobs: list[Job]) -> None:
        work = partial(record, self._store, self._settings, jobs, self._worker)
        successors = await self._persist(partial(work, start_next=not self._stopping))
        self._dismiss(jobs)
        self._admit(successors)
        for job in successors:
            self._observer.received(job.claim)
        self._launch(successors)
        self._observer.finished([report(job) for job in jobs])

    async def _keep_alive(self) -> None:
        timeout = self._settings.claim_timeout
        while True:
            await asyncio.sleep(timeout / 6)
            soon = time.monotonic() + timeout * 2 / 3
            jobs = [job for job in self._active.values() if job.safe_until < soon and not job.lost]
            if jobs := [job for job in jobs if not self._by_shard.is_waiting(job)]:
                await self._by_shard.run(lambda own: self._persist(lambda: self._extend(own)), jobs)

    def _extend(self, jobs: list[Job]) -> None:
        timeout = self._settings.claim_timeout
        safe_until = time.monotonic() + timeout
        until = self._store.clock.now() + timedelta(seconds=timeout)
        running = [job for job in jobs if job.is_started]
        deliveries = self._store.deliveries
        deliveries.extend_if_unstarted([job.claim for job in jobs if not job.is_started], until)
        ours = deliveries.extend_if_running([job.run for job in running], until) if running else ()
        for job in running:
            if job.run.delivery_id in ours:
                job.safe_until = max(job.safe_until, safe_until)
            else:
                job.lost = True

    async def _persist(self, write: Callable[[], T]) -> T:
        """Repeat a write until MongoDB takes it: an outcome in memory outlives an outage."""
        failures = 0
        while True:
            try:
                result = await asyncio.wrap_future(self._threads.submit(write))
            except Exception as error:
                failures += 1
                self._outage.failed(error)
                await asyncio.sleep(backoff(failures, *_RETRY_WAIT_SECONDS))
            else:
                self._outage.ended()
                return result


def _has_lasted(since: float | None, seconds: float) -> bool:
    return since is not None and time.monotonic() - since > seconds


def _take_from(claims: deque[Claim], limit: int | None = None) -> list[Claim]:
    """Take from the front of a queue that another thread may be emptying too."""
    taken = []
    with suppress(IndexError):
        for _ in range(len(claims) if limit is None else limit):
            taken.append(claims.popleft())
    return taken
