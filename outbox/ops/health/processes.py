"""The broker, the lease, the workers and beat: each can only be judged in light of the others."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from outbox.manage.cluster import Cluster, LastRun
from outbox.ops.health.broker import compare_with_workers, fills_queue, waiting_ticks
from outbox.ops.health.finding import Finding, ok, problem, skipped, warning
from outbox.ops.wording import by_reason, counted, duration_text, first_few
from outbox.settings import Settings
from outbox.store import Store

# A takeover needs about one lease time, and must not look like an outage.
_STALE_AFTER_LEASE_TIMES = 3
_MAX_WAIT_SECONDS = 11.0
_POLL_SECONDS = 0.2
# A worker that has been silent for longer was most likely killed and will not return.
_SILENCE_IS_NEWS = timedelta(minutes=10)
_READ_THE_LOG = "Read the workers' logs for lines that start with `cannot`, then restart them."


@dataclass(frozen=True)
class Processes:
    store: Store
    settings: Settings
    cluster: Cluster
    ticks: int | None  # This many wait in the broker. It is None if they were not counted.
    may_wait: bool = True  # Telling a stopped beat from a running one can take some seconds.

    def check(self, broker: Finding) -> Iterator[Finding]:
        theirs = {worker.broker for worker in self.cluster.workers if worker.broker}
        arrive = is_recent(self.cluster.tick, self.settings)
        if self.ticks is not None or broker.level != "ok":
            broker = compare_with_workers(broker, self.settings, theirs, ticks_arrive=arrive)
        workers, beat = self._workers(), self._beat(broker)
        cause = next((one for one in (broker, workers, beat) if one.level == "problem"), None)
        lease = self._lease(cause)
        yield from (broker, lease, workers, *self._worker_troubles(), beat)
        yield self._poll(cause or (lease if lease.level == "problem" else None))
        yield self._recovery(cause)

    def _workers(self) -> Finding:
        workers, ours = self.cluster.workers, self.settings.environment
        alive = self.store.workers.live_environments(self.store.clock.now())
        others = first_few(alive - {ours})
        if not workers:
            message = f"No worker is running in the environment {ours}."
            fix = "Start one: `celery -A outbox worker`."
            if others:
                fix += f" Or correct OUTBOX_ENVIRONMENT: workers of {others} are alive here."
            return problem("workers", "no_worker", message, fix)
        found = (
            f"{counted(len(workers), 'worker')}: {first_few(worker.name for worker in workers)}."
        )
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

    def _worker_troubles(self) -> Iterator[Finding]:
        cluster = self.cluster
        for why, names in by_reason((w.problem, w.name) for w in cluster.workers if w.problem):
            message = f"{names} cannot do the whole job, since {why}."
            fix = "Correct that worker's settings, and restart it."
            yield problem("workers", "worker_problem", message, fix)
        if silent := cluster.silent_workers:
            now, names = self.store.clock.now(), first_few(worker.name for worker in silent)
            is_news = any(now - worker.seen_at < _SILENCE_IS_NEWS for worker in silent)
            yield (problem if is_news and cluster.workers else warning)(
                "workers",
                "worker_silent",
                f"The heartbeat of {names} has stopped without a goodbye.",
                "If it still runs, mend its connection to MongoDB. If it was killed, restart it, "
                "or wait: it is forgotten after an hour.",
            )
        for found in cluster.disagreements:
            fix = "Finish the rollout, so that every worker has the same release and settings."
            groups = "; ".join(f"{value} on {first_few(on)}" for value, on in found.workers.items())
            message = f"The workers differ in {found.subject}: {groups}."
            yield warning("workers", "workers_disagree", message, fix)

    def _beat(self, broker: Finding) -> Finding:
        tick = self.cluster.tick
        if is_recent(tick, self.settings):
            return ok("beat", _last("tick", tick))
        if self.ticks is None:
            return skipped("beat", "a broker that works")
        waiting = f"The broker holds {counted(self.ticks, 'tick')} from beat"
        if not self.ticks or (not self.cluster.workers and self._ticks_are_left_over(self.ticks)):
            return problem(
                "beat",
                "no_beat",
                f"There is no beat. {_last('tick', tick)} Without it, nobody takes over from a "
                "leader and nothing is recovered.",
                "Start `celery -A outbox beat`, with the workers' OUTBOX_BROKER_URL and "
                "OUTBOX_ENVIRONMENT. A worker of an app with `install(app)` needs no beat.",
            )
        if not self.cluster.workers or broker.level == "problem":
            full = " The queue is full, so they may be old." * fills_queue(self.ticks)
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
        if not self.may_wait or fills_queue(before) or patience > _MAX_WAIT_SECONDS:
            return False
        deadline = time.monotonic() + patience
        while waiting_ticks(self.settings) == before:
            if time.monotonic() > deadline:
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _lease(self, cause: Finding | None) -> Finding:
        name, leader = self.cluster.lease, self.cluster.leader
        if leader is None:
            return _stopped("lease", "no_leader", f"Nobody holds {name}.", cause)
        if self.cluster.vacant_partitions:
            numbers = ", ".join(str(number + 1) for number in self.cluster.vacant_partitions)
            vacant = f"partition {numbers} of {self.cluster.partitions}"
            message = f"Nobody polls {vacant}, so some tenants' events wait."
            return _stopped("lease", "partition_without_poller", message, cause)
        if self.cluster.partitions > 1:
            nodes = first_few({poller.node for poller in self.cluster.pollers})
            return ok(
                "lease", f"All {self.cluster.partitions} slots of {name} are held, by {nodes}."
            )
        held = duration_text(self._seconds_since(leader.since))
        return ok("lease", f"{leader.node} has held {name} for {held}.")

    def _poll(self, cause: Finding | None) -> Finding:
        poll = self.cluster.poll
        if is_recent(poll, self.settings):
            return ok("poll", _last("poll", poll))
        return _stopped("poll", "no_poll", _last("poll", poll), cause)

    def _recovery(self, cause: Finding | None) -> Finding:
        last, leader = self.cluster.recovery, self.cluster.leader
        takeover = _STALE_AFTER_LEASE_TIMES * self.settings.lease_time
        limit = takeover + 2 * self.settings.recovery_interval
        if last and last.age <= limit:
            return ok("recovery", _last("recovery", last))
        if not cause and leader and self._seconds_since(leader.since) <= limit:
            return ok("recovery", "The leader is new, and the first recovery is yet to come.")
        return _stopped("recovery", "no_recovery", _last("recovery", last), cause)

    def _seconds_since(self, moment: datetime) -> float:
        return max(0, (self.store.clock.now() - moment).total_seconds())


def is_recent(pulse: LastRun | None, settings: Settings) -> bool:
    return pulse is not None and pulse.age <= _STALE_AFTER_LEASE_TIMES * settings.lease_time


def _last(job: str, pulse: LastRun | None) -> str:
    if pulse is None:
        return f"No {job} has been seen yet."
    return f"The last {job} was {duration_text(pulse.age)} ago, on {pulse.worker}."


def _stopped(check: str, code: str, message: str, cause: Finding | None) -> Finding:
    if cause:
        return warning(check, code, message, f"This follows from the problem at `{cause.check}`.")
    return problem(check, code, message, _READ_THE_LOG)
