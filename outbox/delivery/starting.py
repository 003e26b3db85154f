"""Starting claims, and loading what it takes to send them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from outbox.errors import InvalidEvent
from outbox.model.delivery import (
    ENDPOINT_DELETED,
    EVENT_DELETED,
    EXPIRED,
    HAND_BACK,
    IDENTITY_LENGTH,
    TOKEN_LENGTH,
    Claim,
    Decision,
    Reason,
    Run,
    id_bytes,
    slots_for,
)
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event, as_sent, parse_event
from outbox.model.job import Events, Job
from outbox.model.names import Status
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import DeliveryRow, to_run
from outbox.store.shards import EventRef

# A worker goes on with one line for this many seconds. Then other lines get a turn.
LINE_TURN_SECONDS = 2.0
# The poller applied OUTBOX_MAX_PAYLOAD. Lowering it later must not fail what was accepted.
_ANY_SIZE = 1 << 30


class Started(NamedTuple):
    jobs: list[Job]  # A job that has a decision already must not be sent.
    to_render: list[Job]  # These need preparing, and are left for `start_rendered`.
    too_large: list[tuple[Claim, int]]  # These did not fit, each with the slots that it needs.
    unwanted: list[Claim]  # Another worker should take these.


def start(
    store: Store,
    settings: Settings,
    claims: Sequence[Claim],
    run_id: str,
    worker: str,
    *,
    room: int,
    leaves_to_others: Callable[[Endpoint], bool] = lambda endpoint: False,
) -> Started:
    """Make a job of each claim that this call, or an earlier one with `run_id`, is first to start.

    The deliveries are read first, so a worker starts only what it has the slots and the means for.
    """
    read_at, now = time.monotonic(), store.clock.now()
    ids = {claim.delivery_id for claim in claims}
    rows, endpoints = store.overlap(
        lambda: {row["_id"]: row for row in store.delivery_queries.startable(ids, run_id)},
        lambda: store.endpoints.load({id_[IDENTITY_LENGTH + 1 :] for id_ in ids}),
    )
    result = Started([], [], [], [])
    for claim in claims:
        if (row := rows.get(claim.delivery_id)) is None or not _may_start(claim, row):
            continue
        del rows[claim.delivery_id]
        endpoint = endpoints.get(row["endpoint"])
        slots = slots_for(row.get("size", 0), settings.worker_bytes, settings.worker_slots)
        if "run" not in row and endpoint and leaves_to_others(endpoint):
            result.unwanted.append(claim)
        elif "run" not in row and slots > room:
            result.too_large.append((claim, slots))
        else:
            room -= slots
            run = to_run(row, run_id, claim.token, row["attempts"], now)
            job = Job(claim, run, read_at + settings.claim_timeout, endpoint, slots=slots)
            job.read_at, job.turn_ends = read_at, read_at + LINE_TURN_SECONDS
            is_held_up = "run" in row or _obstacle(job, now)
            renders = endpoint and needs_preparing(endpoint) and not is_held_up
            (result.to_render if renders else result.jobs).append(job)
    runs = [job.run for job in result.jobs]
    if not (to_load := [job.run for job in result.jobs + result.to_render]):
        return result
    until = now + timedelta(seconds=settings.claim_timeout)
    ours, events = store.overlap(
        lambda: store.deliveries.start_if_claimed(runs, worker, until) if runs else set(),
        lambda: load_events(store, to_load),
    )
    for job in result.to_render:
        event = _event_of(job, events)
        job.event = event if isinstance(event, Event) else None
    return result._replace(jobs=ready_to_send(result.jobs, ours, events, now))


def needs_preparing(endpoint: Endpoint) -> bool:
    """A transform is rendered, and a batch is gathered, before the start."""
    return bool(endpoint.transform) or "batch" in endpoint.options


def start_rendered(
    store: Store, settings: Settings, jobs: Sequence[Job], run_id: str, worker: str
) -> list[Job]:
    """Start the jobs whose transform is rendered, and return those that were still unstarted.

    Rendering may have taken long, so each event and each endpoint is read again.
    """
    read_at, now = time.monotonic(), store.clock.now()
    runs, until = [job.run for job in jobs], now + timedelta(seconds=settings.claim_timeout)
    for run in runs:
        run.id, run.started_at = run_id, now
    ours, events, endpoints = store.overlap(
        lambda: store.deliveries.start_if_claimed(runs, worker, until),
        lambda: load_events(store, runs),
        lambda: store.endpoints.load({run.endpoint_id for run in runs}),
    )
    for job in jobs:
        job.endpoint = endpoints.get(job.run.endpoint_id)
        job.read_at, job.safe_until = read_at, read_at + settings.claim_timeout
    return ready_to_send(jobs, ours, events, now)


def load_events(store: Store, runs: Sequence[Run], ahead: Sequence[DeliveryRow] = ()) -> Events:
    refs = [EventRef(run.event_document_id, run.tenant) for run in runs]
    refs += [EventRef(row["event"], row["tenant"]) for row in ahead]
    events: Events = {}
    for document in store.event_queries.load(refs):
        key = (document["outbox"]["origin"], id_bytes(document["_id"]))
        try:
            events[key] = as_sent(parse_event(document, max_payload=_ANY_SIZE))
        except InvalidEvent as error:
            events[key] = storable(str(error))
    return events


def ready_to_send(jobs: Sequence[Job], ours: set[str], events: Events, now: datetime) -> list[Job]:
    """Give each job that was started its event, or the decision that it must not be sent."""
    started = [job for job in jobs if job.run.delivery_id in ours]
    for job in started:
        job.is_started, event = True, _event_of(job, events)
        job.decision = _obstacle(job, now) if isinstance(event, Event) else _unsendable(event)
        if job.endpoint and (job.endpoint.transform or None) != job.transform:
            job.decision = job.decision or HAND_BACK  # The transform changed a moment ago.
        if job.decision:
            job.reply = None
        elif isinstance(event, Event):
            job.event = job.event or event
    return started


def _event_of(job: Job, events: Events) -> Event | str:
    """The job's event, or why it cannot be sent."""
    run = job.run
    key = (run.delivery_id[:TOKEN_LENGTH], id_bytes(run.event_document_id))
    event = events.get(key, EVENT_DELETED)
    if isinstance(event, Event) and run.attempt > 1:
        return replace(event, attempt=run.attempt)
    return event


def _may_start(claim: Claim, row: DeliveryRow) -> bool:
    if "run" in row:
        return claim.token == row["startedBy"]
    return claim.token in row["claimTokens"]


def _obstacle(job: Job, now: datetime) -> Decision | None:
    if job.endpoint is None:
        return _unsendable(ENDPOINT_DELETED)
    if job.run.expires_at is not None and job.run.expires_at <= now:
        return Decision(Status.FAILED, EXPIRED, reason=Reason.EXPIRED)
    # The poller may have claimed it just before the circuit opened.
    awaits_probe = job.endpoint.probe_at is not None and job.endpoint.probe_at > now
    return HAND_BACK if awaits_probe or job.endpoint.is_held(now) else None


def _unsendable(error: str) -> Decision:
    return Decision(Status.FAILED, error, reason=Reason.UNSENDABLE)
