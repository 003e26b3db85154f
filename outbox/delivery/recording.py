"""Recording how a batch of jobs ended, in few writes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from outbox.delivery.health import note_health
from outbox.model.delivery import HAND_BACK, Decision, Run
from outbox.model.job import Job, Report
from outbox.model.names import Status
from outbox.model.reply import Outcome
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.attempts import attempt_document

log = logging.getLogger(__name__)


def record(store: Store, settings: Settings, jobs: Sequence[Job], worker: str) -> None:
    """After an error, calling it again is safe."""
    now = store.clock.now()
    open_jobs = [job for job in jobs if not (job.reply and job.reply.recorded)]
    attempts = [attempt_document(j.run, j.reply, j.duration, worker) for j in open_jobs if j.reply]
    if attempts:
        store.attempts.record(attempts)
    # Before the claims end: that frees room, which the leader must not give to a held endpoint.
    note_health(store, settings, jobs, now)
    groups: dict[Decision, list[Run]] = defaultdict(list)
    for job in open_jobs:
        groups[job.decision or HAND_BACK].append(job.run)
    ours = store.deliveries.finish_if_running(groups, now)
    if ours < len(open_jobs):
        log.warning(
            "%d claims had ended before their outcome was stored, so those events may arrive twice",
            len(open_jobs) - ours,
        )
    for job in jobs:
        _count(store, job, now)


def report(job: Job) -> Report:
    if job.reply is not None:
        succeeded = job.reply.outcome is Outcome.SUCCEEDED
        return Report(job.claim, succeeded, job.reply.summary, job.duration)
    if job.decision and job.decision.reason:
        return Report(job.claim, False, job.decision.reason)
    return Report(job.claim, None, "handed back")


def _count(store: Store, job: Job, now: datetime) -> None:
    run, reply, decision = job.run, job.reply, job.decision
    if reply is None or decision is None or job.endpoint is None:
        return
    done = decision.status is Status.DONE
    latency = (now - run.created_at).total_seconds() if done else None
    store.stats.attempt(run.tenant, reply.outcome.value, job.duration, latency)
    level = logging.DEBUG if done else logging.WARNING if decision.reason else logging.INFO
    if log.isEnabledFor(level):
        sequel = "" if done else "; giving up" if decision.reason else "; will try again"
        fields = {
            "eventId": job.claim.event_id,
            "endpoint": job.endpoint.name,
            "attempt": run.attempt,
            "tenant": run.tenant,
            "outcome": reply.outcome.value,
        }
        log.log(level, "%s%s", reply.summary or "delivered", sequel, extra=fields)
