"""What a batch of replies says about each endpoint: well, to be left alone, or dead."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import takewhile
from typing import NamedTuple

from outbox.model.backoff import backoff
from outbox.model.delivery import new_token
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store

log = logging.getLogger(__name__)

LONGEST_PROBE_WAIT_SECONDS = 30.0
# A success says nothing new about an endpoint that had no failure this recently.
_JUST_READ_SECONDS = 0.05
# After a probe has succeeded, this many older deliveries in a row may fail for their own sake.
MAX_EXCUSED = 1000
# A gateway answers these when the service behind it is down, whatever the event.
_GATEWAY_ERRORS = (502, 503, 504)


def affects_health(jobs: Iterable[Job]) -> bool:
    """False if every reply is a first success at an endpoint that was well a moment ago."""
    just_now = time.monotonic() - _JUST_READ_SECONDS
    return any(
        job.reply.outcome is not Outcome.SUCCEEDED
        or job.endpoint.last_error
        or job.read_at < just_now
        or job.run.attempt > 1
        for job in jobs
        if job.endpoint and job.reply and job.endpoint.kind is not Kind.TASK
    )


def note_health(store: Store, settings: Settings, jobs: Iterable[Job], now: datetime) -> None:
    """`jobs` come in the order in which they ended."""
    by_endpoint: dict[str, list[_Attempt]] = defaultdict(list)
    for job in jobs:
        if job.endpoint and job.reply and not job.counted and job.endpoint.kind is not Kind.TASK:
            by_endpoint[job.endpoint.id].append(_Attempt(job, job.endpoint, job.reply))
    if well := [id_ for id_, attempts in by_endpoint.items() if _may_clear_failures(attempts)]:
        store.circuits.note_succeeded(well, new_token(now), now)
    for attempts in by_endpoint.values():
        for attempt in attempts:
            if attempt.reply.outcome is Outcome.GONE:
                _disable(store, attempt.endpoint, "it answered 410 Gone", now)
        if hold := max(_hold_asked_by(attempt.reply) for attempt in attempts):
            store.circuits.hold(attempts[0].endpoint.id, now + timedelta(seconds=hold))
        for attempt in attempts:
            attempt.job.counted = True
        _count_since_last_success(store, settings, _after_last(attempts, Outcome.SUCCEEDED), now)


class _Attempt(NamedTuple):
    job: Job
    endpoint: Endpoint
    reply: Reply


def _may_clear_failures(attempts: list[_Attempt]) -> bool:
    has_succeeded = any(attempt.reply.outcome is Outcome.SUCCEEDED for attempt in attempts)
    return has_succeeded and affects_health(attempt.job for attempt in attempts)


def _hold_asked_by(reply: Reply) -> float:
    return (reply.retry_after or 0) if reply.outcome is Outcome.FAILED else 0


def _after_last(attempts: list[_Attempt], *outcomes: Outcome) -> list[_Attempt]:
    return list(takewhile(lambda one: one.reply.outcome not in outcomes, reversed(attempts)))[::-1]


def _count_since_last_success(
    store: Store, settings: Settings, attempts: list[_Attempt], now: datetime
) -> None:
    refusals = (Outcome.DECLINED, Outcome.REJECTED)
    if refused := [attempt for attempt in attempts if attempt.reply.outcome in refusals]:
        _, endpoint, reply = refused[-1]
        store.circuits.note_answered([endpoint.id], new_token(now), now)
        store.circuits.note_refusals(endpoint.id, len(refused), reply.error)
    failed = [
        one for one in _after_last(attempts, *refusals) if one.reply.outcome is Outcome.FAILED
    ]
    if failed := failed and _not_excused(store, failed):
        _, endpoint, reply = failed[-1]
        counted = store.circuits.note_failures(endpoint.id, len(failed), reply.error, now)
        if counted and counted.failures >= settings.breaker_threshold:
            _open_circuit(store, settings, counted, now)


def _not_excused(store: Store, failed: list[_Attempt]) -> list[_Attempt]:
    """Leave out the failures that are the event's fault, as far as that can be told.

    A probe has shown that the endpoint works. If it answers an older delivery with an error, that
    delivery is among those that opened the circuit, and must not shut out the others again.
    """
    endpoint = failed[0].endpoint
    if (proof := store.circuits.proof(endpoint.id)) is None:
        return failed
    counted, first_failures = [], 0
    for attempt in failed:
        run, status = attempt.job.run, attempt.reply.status_code
        answered = endpoint.kind == Kind.HANDLER or status not in (None, *_GATEWAY_ERRORS)
        if answered and run.created_at < proof.at and proof.excused < MAX_EXCUSED:
            first_failures += not run.failures
        else:
            counted.append(attempt)
    if first_failures:
        store.circuits.note_excused(endpoint.id, first_failures)
    return counted


def _open_circuit(store: Store, settings: Settings, endpoint: Endpoint, now: datetime) -> None:
    if endpoint.probe_at is None:
        log.warning(
            "%d failures in a row: only probes are sent until one succeeds",
            endpoint.failures,
            extra={"endpoint": endpoint.name, "tenant": endpoint.tenant},
        )
    failing_for = (now - (endpoint.failing_since or now)).total_seconds()
    # Waiting for as long as it has been failing doubles the wait with each probe.
    longest = min(settings.retry_max, LONGEST_PROBE_WAIT_SECONDS)
    wait = backoff(1, max(settings.retry_initial, failing_for), longest)
    probe_at = now + timedelta(seconds=wait)
    store.circuits.open_if_failing(
        endpoint.id, settings.breaker_threshold, probe_at, new_token(now)
    )
    if endpoint.kind is Kind.WEBHOOK and failing_for >= settings.disable_after:
        reason = f"every request has failed since {endpoint.failing_since:%Y-%m-%d %H:%M} UTC"
        _disable(store, endpoint, reason, now)


def _disable(store: Store, endpoint: Endpoint, reason: str, now: datetime) -> None:
    if store.circuits.disable(endpoint, reason, new_token(now)):
        log.warning(
            "disabled, because %s. Its deliveries are held until `outbox endpoint resume`",
            reason,
            extra={"endpoint": endpoint.name, "tenant": endpoint.tenant},
        )
