"""Runs the scheduler's commands on MongoDB and the broker, for workers and for tests alike."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from datetime import timedelta
from math import inf, nextafter
from typing import assert_never

from pymongo.errors import PyMongoError

from outbox.dispatch import commands as to
from outbox.dispatch.commands import Command, Done, Fact, Signal
from outbox.dispatch.routing import Routing
from outbox.dispatch.scheduler import BURST_SECONDS, Scheduler
from outbox.dispatch.sending import Publisher, Sending
from outbox.dispatch.settle import mark_routed, settle
from outbox.errors import FormatError
from outbox.logs import Outage
from outbox.model.backoff import backoff
from outbox.model.delivery import new_token
from outbox.model.hints import Hints
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.events.states import EventClaim
from outbox.store.monitoring.workers import Capacity
from outbox.store.shards import Partition
from outbox.threads import DaemonThreads

log = logging.getLogger(__name__)

_RETRY_WAIT_SECONDS = (0.05, 2.0)
_CLOCK_WENT_BACK_SECONDS = 5.0


class Dispatcher:
    """`capacity` is called for each survey. `send_hints` reaches the other partitions' pollers."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        publisher: Publisher,
        capacity: Callable[[], Capacity],
        partition: Partition,
        *,
        lease_lost: Callable[[], bool] = lambda: False,
        send_hints: Callable[[Hints], None] = lambda hints: None,
        threads: Executor | None = None,
        burst: float = BURST_SECONDS,
    ) -> None:
        self._store, self._settings, self._capacity = store, settings, capacity
        self._lease_lost, self._send_hints, self._partition = lease_lost, send_hints, partition
        self._threads = threads or DaemonThreads("outbox-poll")
        self._scheduler = Scheduler(settings, partition, burst)
        self._routing = Routing(store, settings)
        self._sending = Sending(store, settings, publisher)
        self._facts: queue.SimpleQueue[Fact] = queue.SimpleQueue()
        self._now = 0.0
        self._fatal: type[Exception] = FormatError
        self._errors: list[Exception] = []
        self.tell: Callable[[Fact], None] = self._facts.put  # Any thread may call it.
        self.outage = Outage(log, "poll")
        self.progress = 0  # This counts the events and deliveries that it has worked on.

    def close(self) -> None:
        """Have `run` store what is in memory, and return. Any thread may call it."""
        self.tell(Signal.CLOSE)

    def run(self, until: Callable[[], bool] | None = None) -> None:
        """Work until closed. With `until`, close once it holds and nothing is left to do.

        A command that keeps failing is left to recovery. With `until` its error is raised too.
        """
        scheduler, self._fatal = self._scheduler, Exception if until else FormatError
        while not (scheduler.is_closing and scheduler.is_idle):
            self.step(scheduler.wake_at - self._now)
            if until and scheduler.is_idle and until() and self._facts.empty():
                self.close()
        if self._errors:
            raise self._errors[0]

    def step(self, wait: float = 0) -> None:
        """Wait up to so many seconds for facts, and begin what the scheduler makes of them."""
        facts: list[Fact] = []
        with suppress(queue.Empty):
            while True:
                facts.append(self._facts.get(timeout=0 if facts else max(0, wait)))
        now = self._store.clock.estimate().timestamp()
        if self._errors or self._lease_lost() or now < self._now - _CLOCK_WENT_BACK_SECONDS:
            facts.append(Signal.CLOSE)
        self._now = max(nextafter(self._now, inf), now)  # No two steps have the same time.
        for command in self._scheduler.step(self._now, facts):
            self._threads.submit(self._carry_out, command)

    def _carry_out(self, command: Command) -> None:
        """Each try uses the same token, so it finds what an earlier one got done."""
        result, failures, timeout = None, 0, self._settings.claim_timeout
        now, give_up_at = self._store.clock.estimate(), time.monotonic() + timeout / 2
        claim = EventClaim(new_token(now), now, now + timedelta(seconds=timeout))
        while result is None:
            try:
                result = self._try(command, claim)
                self.outage.ended()
            except Exception as error:
                self.outage.failed(error)
                is_late = time.monotonic() > give_up_at or (self._scheduler.is_closing and failures)
                if is_late or not isinstance(error, PyMongoError):
                    self._errors += [error] if isinstance(error, self._fatal) else []
                    break
                with suppress(PyMongoError):
                    self._store.schema.mend_after(error)
                time.sleep(backoff(failures, *_RETRY_WAIT_SECONDS) if failures else 0)
                failures += 1
        self.tell(Done(command, result))

    def _try(self, command: Command, claim: EventClaim) -> to.Result:
        store, limit = self._store, 2 * self._settings.batch_size
        match command:
            case to.Survey():
                store.schema.check_format()
                survey = self._sending.survey(command, self._capacity(), self._partition)
                self.progress += survey.more
                return survey
            case to.Find(searches):
                return self._routing.find(searches)
            case to.Route():
                routed, claimed = self._routing.route(command, claim)
                self.progress += claimed
                self._send_hints(Hints(due=list(routed.due)))
                return routed
            case to.Filter(event):
                return self._routing.apply_slow_filters(event)
            case to.Fetch(counts):
                return self._sending.fetch(counts)
            case to.Send(deliveries):
                if self._lease_lost():  # The next poller may have given the same room away.
                    self._sending.keep(deliveries)
                    return to.Sent(claim.token, is_whole=False)
                sent = self._sending.send(deliveries, claim)
                self.progress += 0 if sent.broker_failed else len(deliveries)
                if self._sending.outage.duration > self._settings.lease_time / 2:
                    log.warning("stepping down, in case another node can reach the broker")
                    self.close()
                return sent
            case to.Keep(deliveries):
                self._send_hints(Hints(due=self._sending.keep(deliveries)))
                return True
            case to.Settle(events, everything):
                held = mark_routed(store, events, claim)
                count, due = settle(
                    store, store.clock.now(), limit, self._partition if everything else ()
                )
                self.progress += count
                self._send_hints(Hints(due=due))
                return to.Settled(due, count == limit, held)
            case to.Advance(delivery_ids):
                return to.Settled(settle(store, store.clock.now(), limit, delivery_ids).due)
            case _:
                assert_never(command)
