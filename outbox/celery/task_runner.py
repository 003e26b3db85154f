"""Runs the enqueued tasks in a worker of the application, on threads of its main process.

The runner is a delivery engine whose only sender is Celery's pool. It takes claims from the
outbox's broker, which has one queue for each Celery queue, and only while the pool has room. Its
heartbeat tells the poller which tasks and queues it has, and how many claims it can take.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery.exceptions import InvalidTaskError
from kombu import Consumer
from pymongo.errors import PyMongoError

from outbox.celery import configuration
from outbox.celery.installing import settings_for
from outbox.celery.strategy import read_claim
from outbox.celery.task_pool import TaskPool
from outbox.celery.transport.connection import connect, task_queue
from outbox.celery.transport.hints import HintChannel
from outbox.delivery.engine import Engine
from outbox.endpoints.task.spec import options_of
from outbox.errors import OutboxError
from outbox.logs import Outage
from outbox.model.delivery import Claim
from outbox.model.endpoint import Endpoint
from outbox.model.hints import Hints
from outbox.model.job import Report
from outbox.model.tasks import digest, digests_in
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow
from outbox.threads import start_thread

log = logging.getLogger("outbox.worker")

_HEARTBEAT_SECONDS = 2.0
_CHECK_SECONDS = 0.2


class TaskRunner:
    def __init__(self, worker: Any) -> None:
        settings, shared = settings_for(worker.app)
        configuration.use(shared)
        self._app, self._settings = worker.app, settings
        self._name = f"{worker.hostname}:{os.getpid()}"
        self._store = Store.connect(settings)
        self.pool = TaskPool(worker, self._store, settings)
        self._hints = HintChannel(settings)
        self._engine = Engine(
            self._store, settings, self._name, {}, self, self._lacks_task, self.pool.send
        )
        self._held: set[Claim] = set()  # The engine has these, and has yet to report on them.
        self._has_room, self._stopping, self._stopped = (threading.Event() for _ in range(3))
        self._is_attached, self._next_release = False, 0.0
        self._wake_in, self._wake_out = socket.socketpair()
        self._wake_out.setblocking(False)
        self._heartbeat_thread = start_thread("outbox-heartbeat", self._heartbeat_loop)
        start_thread("outbox-tasks", self._consume)

    def attach(self, consumer: Any) -> None:
        """Celery has connected to its broker. This and `detach` run on its thread."""
        self.pool.attach(consumer)
        self._is_attached = True
        if consumer.hub:
            consumer.hub.add_reader(self._wake_in, self._feed)
            self.pool.wake = self._wake
        else:
            self.pool.wake = lambda: consumer.call_soon(self.pool.feed)

    def detach(self) -> None:
        self._is_attached = False
        self.pool.detach()

    def stop(self) -> None:
        """Call it once Celery's pool has stopped."""
        self._stopping.set()
        self.pool.detach()
        self._engine.stop(self._settings.mongo_timeout)
        self._hints.close()
        self._stopped.set()
        self._heartbeat_thread.join(self._settings.mongo_timeout)

    def received(self, claim: Claim) -> None:
        """The engine never goes on with a line of tasks by itself."""

    def started(self, claims: Sequence[Claim]) -> None:
        """The pollers need no hint: they count only the claims that wait for a delivery engine."""

    def finished(self, reports: Sequence[Report]) -> None:
        self._held.difference_update([report.claim for report in reports])
        self._has_room.set()
        self._hints.finished(reports)
        for report in reports:
            if report.succeeded is not None and (digests := digests_in(report.claim.delivery_id)):
                outcome = "succeeded" if report.succeeded else "failed"
                self._store.stats.count("tasks", task=digests[1], outcome=outcome)

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            self._wake_out.send(b".")

    def _feed(self) -> None:
        self._wake_in.recv(4096)
        self.pool.feed()

    def _lacks_task(self, endpoint: Endpoint) -> bool:
        return endpoint.target["task"] not in self._app.tasks

    def _queues(self) -> frozenset[str]:
        """`celery control add_consumer` may change them at any time."""
        takes = self._is_attached and not self._stopping.is_set()
        return frozenset(self._app.amqp.queues.consume_from if takes else ())

    def _consume(self) -> None:
        outage = Outage(log, "take tasks from OUTBOX_BROKER_URL")
        while not self._stopping.is_set():
            if not (names := self._queues()):
                self._stopping.wait(_CHECK_SECONDS)
                continue
            try:
                with connect(self._settings) as connection:
                    self._take(connection, names, outage)
            except Exception as error:  # kombu's transports share no root error
                self._stopping.wait(outage.failed(error))

    def _take(self, connection: Any, names: frozenset[str], outage: Outage) -> None:
        """A message is acknowledged only once there is room for the next, so none waits here."""
        messages: list[Any] = []
        queues = [task_queue(self._settings, f"{digest(name)}.deliver") for name in names]
        is_redis = connection.transport.driver_type == "redis"
        with Consumer(connection, queues, on_message=messages.append, prefetch_count=1) as consumer:
            while self._queues() == names and not connection.should_fail_back():
                self._release_unwanted()
                self._has_room.clear()
                if (room := self.pool.window() - len(self._held)) <= 0:
                    self._has_room.wait(_CHECK_SECONDS)
                    continue
                while messages:
                    messages.pop().ack()
                if is_redis:  # Our transport then takes that many in one round trip.
                    consumer.qos(prefetch_count=room)
                    consumer.channel.check_alive()
                with suppress(TimeoutError):
                    connection.drain_events(timeout=_CHECK_SECONDS)
                outage.ended()
                for message in messages:
                    self._submit(message)
                self._engine.wake()

    def _submit(self, message: Any) -> None:
        try:
            claim = read_claim(message)
        except InvalidTaskError as error:
            log.error("dropping a malformed message: %s", error)
            return
        if claim not in self._held:  # The broker may bring a message twice.
            self._held.add(claim)
            self._engine.submit(claim)

    def _release_unwanted(self) -> None:
        """Release the claims of tasks that the app lacks. They return at once, so it pauses."""
        if time.monotonic() < self._next_release:
            return
        if claims := self._engine.take_back(all_waiting=False):
            self._held.difference_update(claims)
            self._next_release = time.monotonic() + _CHECK_SECONDS
            with suppress(PyMongoError):  # Then recovery does it.
                self._store.deliveries.release_if_unstarted(claims)
                self._hints.send(Hints(returned=True))

    def _heartbeat_loop(self) -> None:
        outage, store = Outage(log, "offer this worker's tasks in MongoDB"), self._store
        started_at, declared = None, False
        last_queues: frozenset[str] = frozenset()
        last_window, due_at = 0, 0.0
        while not self._stopped.wait(_CHECK_SECONDS / 2):
            queues, window = self._queues(), self.pool.window()
            is_news = queues != last_queues or not last_window / 2 <= window <= 2 * last_window
            if not (is_news or time.monotonic() > due_at):
                continue
            try:
                now = store.clock.now()
                if queues and not declared:
                    store.prepare()
                    store.tasks.declare_limits(self._limits(), min(queues), now)
                    declared = True
                started_at = started_at or now
                row = WorkerRow(
                    name=self._name,
                    slots=0,
                    seen_at=now,
                    started_at=started_at,
                    pollers=self._settings.pollers,
                    claim_timeout=self._settings.claim_timeout,
                    tasks=frozenset(self._app.tasks),
                    queues=queues,
                    task_slots=window,
                )
                lasts = max(self._settings.lease_time, 2 * _HEARTBEAT_SECONDS)
                store.workers.heartbeat(row, now + timedelta(seconds=lasts))
                store.stats.flush(now)
                last_queues, last_window = queues, window
                due_at = time.monotonic() + _HEARTBEAT_SECONDS
                outage.ended()
            except (PyMongoError, OutboxError) as error:  # such as a migration that is under way
                self._stopped.wait(outage.failed(error))
        with suppress(PyMongoError):
            store.workers.leave(self._name)
            store.stats.flush(store.clock.now())

    def _limits(self) -> dict[str, dict[str, Any]]:
        options = {name: options_of(task) for name, task in self._app.tasks.items()}
        return {
            name: {"maxConcurrency": one.max_concurrency, "rateLimit": one.rate_limit}
            for name, one in options.items()
        }
