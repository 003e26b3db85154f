"""Starting claims, and loading what it takes to send them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from outbox.errors import InvalidEvent
from outbox.model.delivery import (
    ENDPOINT_DELETED,
    EVENT_DELETED,
    EXPIRED,
    HAND_BACK,
    TOKEN_LENGTH,
    Claim,
    Decision,
    Reason,
    Run,
    id_bytes,
)
from outbox.model.event import Event, parse_event
from outbox.model.job import Job
from outbox.model.names import Status
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store

# The leader applied OUTBOX_MAX_PAYLOAD. Lowering it later must not fail what was accepted.
_ANY_SIZE = 1 << 30


def start(
    store: Store, settings: Settings, claims: Sequence[Claim], run_id: str, worker: str
) -> list[Job]:
    """A job for each claim that this call, or an earlier one with `run_id`, was first to start.

    A job that has a decision already must not be sent.
    """
    safe_until = time.monotonic() + settings.claim_timeout
    now = store.clock.now()
    until = now + timedelta(seconds=settings.claim_timeout)
    runs = store.deliveries.start_if_claimed(claims, run_id, worker, now, until)
    if not runs:
        return []
    events = _load_events(store, runs)
    endpoints = store.endpoints.load({run.endpoint_id for run in runs})
    event_ids = {claim.delivery_id: claim.event_id for claim in claims}
    jobs = []
    for run in runs:
        claim = Claim(event_ids[run.delivery_id], run.delivery_id, run.token)
        job = Job(claim, run, safe_until, endpoints.get(run.endpoint_id))
        event = events.get((run.delivery_id[:TOKEN_LENGTH], id_bytes(run.event_document_id)))
        if isinstance(event, Event):
            job.event = event if run.attempt == 1 else replace(event, attempt=run.attempt)
            job.decision = _obstacle(job, now)
        else:
            job.decision = _unsendable(event or EVENT_DELETED)
        jobs.append(job)
    return jobs


def _load_events(store: Store, runs: Sequence[Run]) -> dict[tuple[str, bytes], Event | str]:
    """By origin and `_id`. One that was made malformed after routing gives the error instead."""
    events: dict[tuple[str, bytes], Event | str] = {}
    for document in store.event_queries.load([run.event_document_id for run in runs]):
        key = (document["outbox"]["origin"], id_bytes(document["_id"]))
        try:
            events[key] = parse_event(document, max_payload=_ANY_SIZE)
        except InvalidEvent as error:
            events[key] = storable(str(error))
    return events


def _obstacle(job: Job, now: datetime) -> Decision | None:
    if job.endpoint is None:
        return _unsendable(ENDPOINT_DELETED)
    if job.run.expires_at is not None and job.run.expires_at <= now:
        return Decision(Status.FAILED, EXPIRED, reason=Reason.EXPIRED)
    return HAND_BACK if job.endpoint.is_held(now) else None


def _unsendable(error: str) -> Decision:
    return Decision(Status.FAILED, error, reason=Reason.UNSENDABLE)
