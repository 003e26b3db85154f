"""Runs the scheduler's commands on MongoDB and the broker, for workers and for tests alike."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from datetime import timedelta
from typing import assert_never

from pymongo.errors import PyMongoError

from outbox.dispatch import commands as to
from outbox.dispatch.commands import Command, Done, Fact, Signal
from outbox.dispatch.partitions import Partition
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
from outbox.threads import DaemonThreads

log = logging.getLogger(__name__)

_RETRY_WAIT = (0.05, 2.0)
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
        self._lease_lost, self._send_hints = lease_lost, send_hints
        self._threads = threads or DaemonThreads("outbox-poll")
        self._scheduler = Scheduler(settings, partition, burst)
        self._routing = Routing(store, settings)
        self._sending = Sending(store, settings, publisher)
        self._facts: queue.SimpleQueue[Fact | Exception] = queue.SimpleQueue()
        self._is_closing = False
        self.tell: Callable[[Fact], None] = self._facts.put  # Any thread may call it.
        self.outage = Outage(log, "poll")
        self.progress = 0  # This counts the events and deliveries that it has worked on.

    def close(self) -> None:
        """Have `run` store what is in memory, and return. Any thread may call it."""
        self._is_closing = True
        self.tell(Signal.CLOSE)

    def run(self, until: Callable[[], bool] | None = None) -> None:
        """Work until closed. With `until`, close once it holds and nothing is left to do.

        A command that keeps failing is left to recovery. With `until` its error is raised too.
        """
        scheduler, clock, latest = self._scheduler, self._store.clock, 0.0
        facts: list[Fact] = []
        errors: list[Exception] = []
        while True:
            now = clock.estimate().timestamp()
            if not self._is_closing and (
                errors or self._lease_lost() or now < latest - _CLOCK_WENT_BACK_SECONDS
            ):
                self.close()
            latest = max(latest, now)
            for command in scheduler.step(latest, facts):
                self._threads.submit(self._carry_out, command)
            is_over = scheduler.is_idle and (self._is_closing or (until and until()))
            if is_over and self._facts.empty():
                if self._is_closing:
                    break
                self.close()
            facts = []
            with suppress(queue.Empty):
                wait = scheduler.wake_at - latest
                for fact in iter(lambda: self._facts.get(timeout=max(0, wait)), None):  # noqa: B023
                    if not isinstance(fact, Exception):
                        facts.append(fact)
                    elif until or isinstance(fact, FormatError):
                        errors.append(fact)
                    wait = 0
        if errors:
            raise errors[0]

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
                is_late = time.monotonic() > give_up_at or (self._is_closing and failures)
                if is_late or not isinstance(error, PyMongoError):
                    self._facts.put(error)
                    break
                with suppress(PyMongoError):
                    self._store.schema.mend_after(error)
                time.sleep(backoff(failures, *_RETRY_WAIT) if failures else 0)
                failures += 1
        self.tell(Done(command, result))

    def _try(self, command: Command, claim: EventClaim) -> to.Result:
        store, limit = self._store, 2 * self._settings.batch_size
        match command:
            case to.Survey(endpoint_ids):
                store.schema.check_format()
                return self._sending.survey(self._capacity(), endpoint_ids)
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
                count, due = settle(store, store.clock.now(), limit) if everything else (0, [])
                self.progress += count
                self._send_hints(Hints(due=due))
                return to.Settled(due, count == limit, held)
            case to.Advance(delivery_ids):
                return to.Settled(settle(store, store.clock.now(), limit, delivery_ids).due)
            case _:
                assert_never(command)
