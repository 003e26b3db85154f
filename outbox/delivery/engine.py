"""Carries claims through start, send and record, thousands at a time, on one event loop.

Starts and records are each written by one call at a time, which takes all that has gathered
during the last. So a lone claim never waits, and a crowd shares its writes.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

from outbox.delivery.decide import decide
from outbox.delivery.recording import record, report
from outbox.delivery.senders import Senders
from outbox.delivery.starting import start
from outbox.handlers import Handler
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.model.delivery import Claim, new_token
from outbox.model.job import Job, Report
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.threads import DaemonThreads, LoopThread

log = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_WRITE = 500
_RETRY_WAIT = (0.1, 2.0)
_CUT_OFF = Reply(Outcome.INTERRUPTED, "cut off by OUTBOX_SHUTDOWN_TIMEOUT")


class Engine:
    """`submit`, `excess` and `stop` are for other threads. `on_reports` is called on the loop."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        worker: str,
        handlers: Mapping[str, Handler],
        on_reports: Callable[[Sequence[Report]], None],
    ) -> None:
        self._store = store
        self._settings = settings
        self._worker = worker
        self._on_reports = on_reports
        self._waiting: deque[Claim] = deque()
        self._starting = 0
        self._active: dict[str, Job] = {}  # by delivery id, from the start until it is recorded
        self._repeats: dict[str, list[Claim]] = {}  # messages for deliveries that are active
        self._sends: set[asyncio.Task[None]] = set()
        self._ended: list[Job] = []
        self._can_start, self._can_record = asyncio.Event(), asyncio.Event()
        self._drained = asyncio.Event()
        self._signalled = self._stopping = False
        self._outage = Outage(log, "store the progress of deliveries")
        self._threads = DaemonThreads("outbox-store")
        self._thread = LoopThread("outbox-deliver")
        self._thread.submit(self._open(handlers)).result()

    def submit(self, claim: Claim) -> None:
        self._waiting.append(claim)
        if not self._signalled:
            self._signalled = True
            self._thread.loop.call_soon_threadsafe(self._can_start.set)

    def excess(self) -> int:
        """How many submitted claims have no slot yet."""
        taken = len(self._waiting) + self._starting + len(self._active)
        return max(0, taken - self._settings.worker_slots)

    def active_claims(self) -> list[Claim]:
        return [job.claim for job in list(self._active.values())]

    def stop(self, timeout: float) -> None:
        """Hand back what was not sent, and give what is in flight `timeout` to finish."""
        self._thread.submit(self._close(timeout)).result()
        self._thread.stop()

    async def _open(self, handlers: Mapping[str, Handler]) -> None:
        self._senders = Senders(self._store, self._settings, self._worker, handlers)
        loops = (self._start_claims(), self._record_outcomes(), self._keep_alive())
        self._loops = [asyncio.create_task(loop) for loop in loops]

    async def _close(self, timeout: float) -> None:
        self._stopping = True
        self._can_start.set()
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
            self._signalled = False
            while claims := self._next_claims():
                self._starting = len(claims)
                await (self._hand_back(claims) if self._stopping else self._start(claims))
                self._starting = 0
            if self._stopping and not self._active:
                self._drained.set()

    def _next_claims(self) -> list[Claim]:
        free = self._settings.worker_slots - len(self._active)
        room = _MAX_WRITE if self._stopping else min(free, _MAX_WRITE)
        claims: list[Claim] = []
        while self._waiting and len(claims) < room:
            claim = self._waiting.popleft()
            if claim.delivery_id in self._active:
                self._repeats.setdefault(claim.delivery_id, []).append(claim)
            else:
                claims.append(claim)
        return claims

    async def _start(self, claims: list[Claim]) -> None:
        run_id = new_token(self._store.clock.estimate())
        jobs = await self._persist(
            partial(start, self._store, self._settings, claims, run_id, self._worker)
        )
        for job in jobs:
            self._active[job.run.delivery_id] = job
            send = asyncio.create_task(self._send(job))
            self._sends.add(send)
            send.add_done_callback(partial(self._sent, job))
        if len(jobs) < len(claims):
            unused = set(claims) - {job.claim for job in jobs}
            self._on_reports([Report(claim, None, "its claim is over") for claim in unused])

    async def _hand_back(self, claims: list[Claim]) -> None:
        store = self._store
        await self._persist(
            lambda: store.deliveries.release_if_unstarted(claims, store.clock.now())
        )
        self._on_reports([Report(claim, None, "handed back") for claim in claims])

    async def _send(self, job: Job) -> None:
        began = time.monotonic()
        # After a long pause of this process the claim may be another's: then it must not send.
        if job.decision or self._stopping or began >= job.safe_until:
            return
        if job.endpoint and job.event:
            job.reply = _CUT_OFF  # stands if the attempt is cancelled
            try:
                job.reply = await self._senders.send(job, job.endpoint, job.event)
            finally:
                job.duration = time.monotonic() - began

    def _sent(self, job: Job, send: asyncio.Task[None]) -> None:
        self._sends.discard(send)
        if job.reply:
            job.decision = decide(job.run, job.reply, self._settings)
        self._ended.append(job)
        self._can_record.set()

    async def _record_outcomes(self) -> None:
        while True:
            await self._can_record.wait()
            self._can_record.clear()
            while self._ended:
                jobs, self._ended = self._ended[:_MAX_WRITE], self._ended[_MAX_WRITE:]
                await self._persist(
                    partial(record, self._store, self._settings, jobs, self._worker)
                )
                for job in jobs:
                    del self._active[job.run.delivery_id]
                    self._waiting.extend(self._repeats.pop(job.run.delivery_id, ()))
                self._on_reports([report(job) for job in jobs])
                self._can_start.set()

    async def _keep_alive(self) -> None:
        timeout = self._settings.claim_timeout
        while True:
            await asyncio.sleep(timeout / 6)
            soon = time.monotonic() + timeout * 2 / 3
            jobs = [job for job in self._active.values() if job.safe_until < soon and not job.lost]
            if jobs:
                await self._persist(partial(self._extend, jobs))

    def _extend(self, jobs: list[Job]) -> None:
        timeout = self._settings.claim_timeout
        safe_until = time.monotonic() + timeout
        until = self._store.clock.now() + timedelta(seconds=timeout)
        ours = self._store.deliveries.extend_if_running([job.run for job in jobs], until)
        for job in jobs:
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
                await asyncio.sleep(backoff(failures, *_RETRY_WAIT))
            else:
                self._outage.ended()
                return result
