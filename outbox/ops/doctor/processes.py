"""The broker, the lease, the workers and beat: each can only be judged in light of the others."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlsplit

from outbox.celery.transport.connection import MAX_WAITING_TICKS, broker_label
from outbox.errors import ConfigurationError
from outbox.logs import describe
from outbox.manage.status import Cluster, LastRun
from outbox.ops.doctor.finding import Finding, ok, problem, skipped, warning
from outbox.ops.health import silence_limit, waiting_ticks
from outbox.ops.wording import counted, some, span
from outbox.settings import Settings

_DEFAULT_PORTS = {"redis": 6379, "rediss": 6379, "amqp": 5672, "amqps": 5671}
_LONGEST_WATCH = 11.0
_LOOK_EVERY = 0.2
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SAME_BROKER = "Give every worker, beat and server the same OUTBOX_BROKER_URL, and restart them."
_READ_THE_LOG = "Read the workers' logs for lines that start with `cannot`, then restart them."


def ask_broker(settings: Settings) -> tuple[Finding, int | None]:
    """Check the broker, and count the ticks that wait there if it answers."""
    fix = "Start the broker, or correct OUTBOX_BROKER_URL. Events wait safely in MongoDB meanwhile."
    try:
        label = broker_label(settings)
    except ConfigurationError as error:
        return problem("broker", "broker_unreachable", f"{error}.", fix), None
    try:
        return ok("broker", f"{label} answers."), waiting_ticks(settings)
    except Exception as error:  # kombu's transports share no root error
        message = f"{label} cannot be used ({describe(error)})."
        return problem("broker", "broker_unreachable", message, fix), None


@dataclass(frozen=True)
class Processes:
    settings: Settings
    cluster: Cluster
    environments: set[str]  # Each of these has a live worker on the same collections.
    now: datetime
    ticks: int | None

    def check(self, broker: Finding) -> Iterator[Finding]:
        broker = self._broker(broker)
        workers, beat = self._workers(), self._beat(broker)
        cause = next((one for one in (broker, workers, beat) if one.level == "problem"), None)
        lease = self._lease(cause)
        yield from (broker, lease, workers, beat)
        yield self._poll(cause or (lease if lease.level == "problem" else None))
        yield self._recovery(cause)

    def _broker(self, reached: Finding) -> Finding:
        theirs = {worker.broker for worker in self.cluster.workers if worker.broker}
        if reached.level != "ok":
            fix = f"The workers use {some(theirs)}. {reached.fix}" if theirs else reached.fix
            return problem("broker", "broker_unreachable", reached.message, fix or "")
        ours = broker_label(self.settings)
        host, place = _address(ours)
        others = {label for label in theirs if _address(label) != (host, place)}
        if not others:
            return reached
        message = f"OUTBOX_BROKER_URL names {ours}, but workers use {some(others)}."
        only_by_name = all(_address(label)[1] == place for label in others)
        if only_by_name and self._is_recent(self.cluster.tick):
            fix = f"Nothing, if these are names of one server. Otherwise: {_SAME_BROKER}"
            return warning("broker", "broker_named_differently", message, fix)
        return problem("broker", "wrong_broker", message, _SAME_BROKER)

    def _workers(self) -> Finding:
        workers, ours = self.cluster.workers, self.settings.environment
        others = some(self.environments - {ours})
        if not workers:
            message = f"No worker of the environment {ours} is alive."
            fix = "Start one: `celery -A tasks worker`."
            if others:
                fix += f" Or correct OUTBOX_ENVIRONMENT: workers of {others} are alive here."
            return problem("workers", "no_worker", message, fix)
        found = f"{counted(len(workers), 'worker')}: {some(worker.name for worker in workers)}."
        if not others:
            return ok("workers", found)
        return problem(
            "workers",
            "shared_collections",
            f"{found} Workers of the environment {others} use the same collections, so they take "
            f"and deliver the events of {ours}.",
            "Give each environment its own database in OUTBOX_MONGO_URL, or its own "
            "OUTBOX_COLLECTION_PREFIX.",
        )

    def _beat(self, broker: Finding) -> Finding:
        tick = self.cluster.tick
        if self._is_recent(tick):
            return ok("beat", _last("tick", tick))
        if self.ticks is None:
            return skipped("beat", "the broker")
        waiting = f"The broker holds {counted(self.ticks, 'tick')} from beat"
        if not self.ticks or (not self.cluster.workers and self._ticks_are_left_over(self.ticks)):
            return problem(
                "beat",
                "no_beat",
                f"There is no beat. {_last('tick', tick)} Without it, nobody takes over from a "
                "leader and nothing is recovered.",
                "Start `celery -A tasks beat`, with the workers' OUTBOX_BROKER_URL and "
                "OUTBOX_ENVIRONMENT.",
            )
        if not self.cluster.workers or broker.level == "problem":
            full = " The queue is full, so they may be old." * (self.ticks >= MAX_WAITING_TICKS)
            return ok("beat", f"{waiting}, for a worker to take.{full}")
        return problem(
            "beat",
            "ticks_not_taken",
            f"{waiting}, but no worker takes them.",
            f"Start the workers without -Q, so that they read {self.settings.queue_name('poll')}. "
            + _READ_THE_LOG,
        )

    def _ticks_are_left_over(self, before: int) -> bool:
        """A stopping worker leaves a few ticks too. Only a running beat adds more."""
        patience = 1 + 2 * self.settings.poll_interval
        if before >= MAX_WAITING_TICKS or patience > _LONGEST_WATCH:
            return False
        deadline = time.monotonic() + patience
        while ask_broker(self.settings)[1] == before:
            if time.monotonic() > deadline:
                return True
            time.sleep(_LOOK_EVERY)
        return False

    def _lease(self, cause: Finding | None) -> Finding:
        name, leader = self.cluster.lease, self.cluster.leader
        if leader is None:
            return _stopped("lease", "no_leader", f"Nobody holds {name}.", cause)
        held = span(max(0, (self.now - leader.since).total_seconds()))
        return ok("lease", f"{leader.node} has held {name} for {held}.")

    def _poll(self, cause: Finding | None) -> Finding:
        poll = self.cluster.poll
        if self._is_recent(poll):
            return ok("poll", _last("poll", poll))
        return _stopped("poll", "no_poll", _last("poll", poll), cause)

    def _recovery(self, cause: Finding | None) -> Finding:
        last, leader = self.cluster.recovery, self.cluster.leader
        limit = silence_limit(self.settings) + 2 * self.settings.recovery_interval
        if last and last.age <= limit:
            return ok("recovery", _last("recovery", last))
        if not cause and leader and (self.now - leader.since).total_seconds() <= limit:
            return ok("recovery", "The leader is new, and the first recovery is yet to come.")
        return _stopped("recovery", "no_recovery", _last("recovery", last), cause)

    def _is_recent(self, pulse: LastRun | None) -> bool:
        return pulse is not None and pulse.age <= silence_limit(self.settings)


def _last(job: str, pulse: LastRun | None) -> str:
    if pulse is None:
        return f"No {job} has been seen yet."
    return f"The last {job} was {span(pulse.age)} ago, on {pulse.worker}."


def _stopped(check: str, code: str, message: str, cause: Finding | None) -> Finding:
    if cause:
        return warning(check, code, message, f"This follows from the problem at `{cause.check}`.")
    return problem(check, code, message, _READ_THE_LOG)


def _address(label: str) -> tuple[str | None, tuple[str, int | None, str]]:
    """Split a broker's URL into its host and the rest, with defaults spelled out."""
    try:
        url = urlsplit(label)
        scheme = url.scheme.removeprefix("py")
        port = url.port or _DEFAULT_PORTS.get(scheme)
    except ValueError:
        return label, ("", None, "")
    path = url.path.strip("/") or ("0" if scheme.startswith("redis") else "")
    return _LOOPBACK[0] if url.hostname in _LOOPBACK else url.hostname, (scheme, port, path)
