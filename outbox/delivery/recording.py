"""Recording how a batch of jobs ended, in few writes."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from outbox.delivery.health import affects_health, note_health
from outbox.delivery.next_in_key import (
    has_read_ahead,
    may_start_next,
    plan_successors,
    start_successors,
)
from outbox.model.delivery import DONE, HAND_BACK, TOKEN_LENGTH, Decision, Run
from outbox.model.job import Job, Report
from outbox.model.names import Status
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.attempts import attempt_document
from outbox.store.shards import EventRef

log = logging.getLogger(__name__)

MAX_RECORDED_OWN_FAULTS = 20


def record(
    store: Store, settings: Settings, jobs: Sequence[Job], worker: str, *, start_next: bool = False
) -> list[Job]:
    """Store how the jobs ended. After an error, calling it again is safe.

    With `start_next` it also starts the next delivery of each ordering key, where it may, and
    returns those.
    """
    now = store.clock.now()
    open_jobs = [job for job in jobs if not (job.reply and job.reply.recorded)]
    sole = {job.run.delivery_id: _ref(job) for job in open_jobs if _ends_its_event(job)}
    # A repeat keeps the first try's successors, which share one token and may have started.
    start_next = start_next and not any(job.successor for job in jobs)
    heads = [job for job in open_jobs if start_next and may_start_next(job, settings)]

    attempts = [
        attempt_document(job.run, job.reply, job.duration, worker)
        for job in open_jobs
        if job.reply and _is_recorded(job.run, job.reply)
    ]
    if heads and has_read_ahead(heads):
        plan_successors(store, settings, heads)
        heads = []
    # All this comes before the claims end. A held endpoint must not get the room that they free,
    # and a crash after an event has ended must leave a claim for recovery.
    _, _, finished, _ = store.overlap(
        lambda: store.attempts.record(attempts) if attempts else None,
        (lambda: note_health(store, settings, jobs, now)) if affects_health(jobs) else None,
        (lambda: finish_sole_events(store, sole, now)) if sole else None,
        (lambda: plan_successors(store, settings, heads)) if heads else None,
    )
    for job in open_jobs:
        job.settled = bool(finished) and job.run.delivery_id in sole
    lost = _finish(store, [job for job in open_jobs if not job.successor], now)
    with_successor = [job for job in open_jobs if job.successor]
    successors = start_successors(store, settings, with_successor, worker)
    if lost or len(successors) < len(with_successor):
        store.erasure.erase_late_responses([job.run for job in open_jobs])
    for job in jobs:
        _count(store, job, now)
    return successors


def finish_sole_events(store: Store, events: Mapping[str, EventRef], now: datetime) -> bool:
    """Finish events whose only delivery, the key of each, has succeeded. False if any was left."""
    origins = {id(ref): id_[:TOKEN_LENGTH] for id_, ref in events.items()}

    def finish(free: Sequence[EventRef]) -> int:
        by_origin: dict[str, list[EventRef]] = defaultdict(list)
        for ref in free:
            by_origin[origins[id(ref)]].append(ref)
        return store.events.finish_if_untouched(by_origin, now)

    return store.event_locks.write_skipping_locked(list(events.values()), finish)[0] == len(events)


def _finish(store: Store, jobs: list[Job], now: datetime) -> int:
    """Return how many of the claims had ended already."""
    groups: dict[Decision, list[Run]] = defaultdict(list)
    for job in jobs:
        if not job.settled:
            groups[job.decision or HAND_BACK].append(job.run)
    quiet = [job.run for job in jobs if job.settled]
    if lost := len(jobs) - store.deliveries.finish_if_running(groups, now, quiet):
        log.warning(
            "%d claims had ended before their outcome was stored, so those events may arrive twice",
            lost,
        )
    return lost


def _ends_its_event(job: Job) -> bool:
    return job.decision == DONE and job.run.is_sole and job.run.line is None


def _ref(job: Job) -> EventRef:
    return EventRef(job.run.event_document_id, job.run.tenant, job.claim.event_id)


def _is_recorded(run: Run, reply: Reply) -> bool:
    """A fault of ours is retried without end, so only the first of them get a document each."""
    return reply.outcome is not Outcome.UNAVAILABLE or run.own_faults < MAX_RECORDED_OWN_FAULTS


def report(job: Job) -> Report:
    decision = job.decision or HAND_BACK
    succeeded: bool | None
    if job.reply is not None:
        succeeded, summary = job.reply.outcome is Outcome.SUCCEEDED, job.reply.summary
    else:
        succeeded, summary = (False, decision.reason) if decision.reason else (None, "handed back")
    waits = decision.status is Status.PENDING
    return Report(
        job.claim,
        succeeded,
        summary,
        job.duration,
        job.run.tenant,
        due_in=decision.wait if waits else None,
        successor=job.successor.claim if job.successor and job.successor.is_started else None,
        unsettled=not (waits or job.settled),
    )


def _count(store: Store, job: Job, now: datetime) -> None:
    run, reply, decision = job.run, job.reply, job.decision
    if reply is None or decision is None or job.endpoint is None:
        return
    done = decision.status is Status.DONE
    latency = (now - run.created_at).total_seconds() if done else None
    charted = job.endpoint.tenant if job.endpoint.is_hidden else run.tenant
    store.stats.attempt(charted, reply.outcome.value, job.duration, latency)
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
