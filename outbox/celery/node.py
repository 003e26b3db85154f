"""All that one worker process runs: the delivery engine, the poller, recovery and a heartbeat."""

import gc
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from celery.worker.state import maybe_shutdown
from pymongo.errors import PyMongoError

from outbox.celery.task_events import TaskEvents
from outbox.celery.transport.connection import broker_label
from outbox.celery.transport.hints import HintChannel
from outbox.celery.transport.publisher import KombuPublisher
from outbox.delivery.engine import Engine
from outbox.delivery.readiness import Readiness
from outbox.dispatch import partitions
from outbox.dispatch.poller import Poller
from outbox.endpoints.handler import celery_app
from outbox.endpoints.handler.declaring import Declarations
from outbox.leader import BackendError, Elected, Failed
from outbox.logs import Outage
from outbox.migration import convert_history, migrate
from outbox.model.delivery import Claim
from outbox.model.job import Report
from outbox.recovery.job import RecoveryJob
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow
from outbox.store.shards import Partition
from outbox.threads import start_thread

log = logging.getLogger("outbox.worker")

_HEARTBEAT_SECONDS = 2.0
_OPEN_FILES = 65_536
# A worker whose heartbeat is this late takes itself for cut off from MongoDB.
_CUT_OFF_SECONDS = 2.0


class Node:
    def __init__(self, app: Any, hostname: str) -> None:
        """Waits for MongoDB for as long as it takes."""
        settings: Settings = app.settings
        self._settings = settings
        self.hostname = hostname
        self._name = name = f"{hostname}:{os.getpid()}"
        self._handlers = celery_app.prepare_process(settings)
        self._store = store = Store.connect(settings)
        self._declarations = Declarations(store, self._handlers.values())
        self._stopping = threading.Event()
        self._stopped = threading.Event()
        self._recovering = threading.Lock()
        self._noted_tick: float | None = None
        self._hints = HintChannel(settings)
        self.poller = Poller(
            store,
            lambda: KombuPublisher(settings),
            self._hints,
            settings,
            name,
            self._recover_partition,
        )
        self._readiness = Readiness(store, settings, name, self._handlers)
        self._return_publisher = KombuPublisher(settings)
        self._started_at: datetime | None = None
        self._ticked_at: datetime | None = None
        self._heartbeat_seconds = min(_HEARTBEAT_SECONDS, settings.lease_time / 3)
        self._is_cut_off = False
        self._prepare()
        _raise_file_limit()
        publisher = KombuPublisher(settings, store.delivery_queries.open_claims)
        self._recovery = RecoveryJob(store, publisher, settings, name)
        self.task_events = TaskEvents(app, settings, hostname)
        leaves_to_others = self._readiness.leaves_to_others
        self.engine = Engine(store, settings, name, self._handlers, self, leaves_to_others)
        self._heartbeat_at = time.monotonic()  # A slow start is no sign of being cut off.
        self._heartbeat_thread = start_thread("outbox-heartbeat", self._heartbeat_loop)
        start_thread("outbox-migrate", self._convert_history)
        gc.freeze()  # What is loaded by now stays, and need not be scanned again.
        log.info(
            "ready to deliver as %s, with %d slots and the handlers %s; the lease is %s",
            name,
            settings.worker_slots,
            sorted(handler.name for handler in self._handlers.values()),
            settings.lease_name("poll"),
        )

    def received(self, claim: Claim) -> None:
        self.task_events.received(claim)

    def started(self, claims: Sequence[Claim]) -> None:
        self._hints.started(claims)

    def finished(self, reports: Sequence[Report]) -> None:
        self._hints.finished(reports)
        self.task_events.finished(reports)

    def recover(self) -> dict[str, int] | str:
        if self._stopping.is_set() or not self._recovering.acquire(blocking=False):
            return "skipped"
        try:
            if partitions.in_use(self._store, self._settings) > 1:
                return "skipped"
            election = self._recovery.run(catch_up=True, stopping=self._stopping.is_set)
        except PyMongoError:  # The heartbeat reports the outage.
            return "failed"
        finally:
            self._recovering.release()
        if not isinstance(election, Elected):
            return "failed" if isinstance(election, Failed) else "skipped"
        totals: Counter[str] = Counter()
        for result in election.value:
            totals.update(result.counts())
        return dict(totals)

    def _recover_partition(self, partition: Partition, ended: threading.Event) -> None:
        """With several pollers, each recovers its own claims, and beat's tick does nothing."""
        if partition.of > 1:
            store, settings = self._store, self._settings
            publisher = KombuPublisher(settings, store.delivery_queries.open_claims)
            RecoveryJob(store, publisher, settings, self._name, partition).run_until(ended)

    def refused_queues(self) -> set[str]:
        """The queues that this worker should leave to the others for now."""
        queue_name = self._settings.queue_name
        silence = time.monotonic() - self._heartbeat_at
        is_cut_off = silence > self._heartbeat_seconds + _CUT_OFF_SECONDS
        if is_cut_off and not self._is_cut_off:
            log.warning("leaving all tasks to the other workers until MongoDB answers again")
        self._is_cut_off = is_cut_off
        if is_cut_off:
            return {queue_name("deliver"), queue_name("poll"), queue_name("recover")}
        is_unable = self._readiness.stands_aside or self.engine.is_stuck()
        return {queue_name("deliver")} if is_unable else set()

    def return_messages(self, *, all_waiting: bool) -> None:
        """Send the broker the claims that this worker will not start. They need no write."""
        claims = self.engine.take_back(all_waiting=all_waiting)
        unsent = self._return_publisher.publish(claims)
        for claim in claims:
            if claim.delivery_id in unsent:
                self.engine.submit(claim)
        if unsent:
            self.engine.wake()

    def stop(self, timeout: float) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        if self.poller.stop():
            with suppress(PyMongoError):
                self._send_heartbeat()  # It offers no slots now, so the next poller counts on none.
            self.poller.call_successor()
        self.engine.stop(timeout)
        self._hints.close()
        self.task_events.stop()
        self._stopped.set()
        self._heartbeat_thread.join(self._settings.mongo_timeout)
        log.info("stopped")

    def _prepare(self) -> None:
        outage = Outage(log, "prepare the database at OUTBOX_MONGO_URL")
        while True:
            try:
                migrate(self._store, self._settings, exit_if_asked=maybe_shutdown)
                self._declarations.declare()
                self._send_heartbeat()
            except (PyMongoError, BackendError) as error:
                time.sleep(outage.failed(error))
                maybe_shutdown()
            else:
                outage.ended()
                return

    def _convert_history(self) -> None:
        outage = Outage(log, "migrate finished work")
        while not self._stopping.is_set():
            try:
                convert_history(self._store, self._settings)
                return
            except (PyMongoError, BackendError) as error:
                self._stopping.wait(outage.failed(error))

    def _heartbeat_loop(self) -> None:
        outage = Outage(log, "send its heartbeat to MongoDB")
        while not self._stopped.wait(self._heartbeat_seconds):
            try:
                self._readiness.review()
                self._send_heartbeat()
                self._declarations.follow()
                outage.ended()
            except PyMongoError as error:
                outage.failed(error)
        with suppress(PyMongoError):
            self._store.workers.leave(self._name)
            self._store.stats.flush(self._store.clock.now())

    def _send_heartbeat(self) -> None:
        store, settings = self._store, self._settings
        now = store.clock.now()
        until = now + timedelta(seconds=max(settings.lease_time, 2 * _HEARTBEAT_SECONDS))
        if (tick := self.poller.last_tick) is not None and tick != self._noted_tick:
            self._ticked_at = now - timedelta(seconds=time.monotonic() - tick)
            store.workers.note_pulse("tick", self._name, self._ticked_at)
            self._noted_tick = tick
        self._started_at = self._started_at or now
        takes_none = self._stopping.is_set() or self._readiness.stands_aside
        row = WorkerRow(
            name=self._name,
            slots=0 if takes_none else settings.worker_slots,
            seen_at=now,
            broker=broker_label(settings),
            handlers=frozenset(self._handlers),
            declarations=self._declarations.ids,
            key_ids=self._readiness.key_ids,
            problem=self._readiness.problem,
            pollers=settings.pollers,
            claim_timeout=settings.claim_timeout,
            started_at=self._started_at,
            ticked_at=self._ticked_at,
        )
        store.workers.heartbeat(row, until)
        self._heartbeat_at = time.monotonic()
        store.stats.flush(now)


def _raise_file_limit() -> None:
    """Each request in flight takes a descriptor, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
