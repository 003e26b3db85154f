"""Handing a pull endpoint's deliveries to its consumers, and recording what they answer.

The poller stores such deliveries and never claims them. A consumer's request does what the poller
and a worker do for a webhook: it claims and starts them. The visibility time is the claim's
expiry, a receipt names the run, and an ack, a nack or the expiry is the attempt's reply.
"""

import asyncio
import random
import re
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from math import ceil

from outbox.delivery.decide import decide
from outbox.delivery.recording import record
from outbox.delivery.rendering import render
from outbox.delivery.starting import start, start_rendered
from outbox.endpoints.transforms.renderers import Renderers, with_renderers
from outbox.model.delivery import IDENTITY_LENGTH, TOKEN_LENGTH, Claim, delivery_id, new_token
from outbox.model.endpoint import Endpoint
from outbox.model.job import Job
from outbox.model.message import ReceivedMessage
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import DeliveryRow, to_run

MAX_PAYLOAD_BYTES = 4 * 1024 * 1024  # One answer holds this much, or else one message.

WORKER = "a pull consumer"
RECEIPT = re.compile(rf"([0-9a-f]{{{IDENTITY_LENGTH}}})\.([0-9a-f]{{{TOKEN_LENGTH}}})")

_TIMED_OUT = Reply(Outcome.DECLINED, "no ack came within the visibility time", retry_after=0)
_TRIES = 5
_RENDER_AT_ONCE = 10
_RENDER_SECONDS = 1.0


def receive(
    store: Store,
    settings: Settings,
    endpoint: Endpoint,
    limit: int,
    visibility: float,
) -> list[ReceivedMessage]:
    if not (claims := _claim(store, settings, endpoint, limit)):
        return []
    run_id = new_token(store.clock.estimate())
    visible = settings.model_copy(update={"claim_timeout": visibility})
    room = len(claims) * settings.worker_slots
    jobs, to_render, _, _ = start(store, visible, claims, run_id, WORKER, room=room)
    if to_render:
        count = with_renderers(partial(_render_some, to_render))
        store.deliveries.release_if_unstarted(job.claim for job in to_render[count:])
        jobs += start_rendered(store, visible, to_render[:count], run_id, WORKER)
    if unsent := [job for job in jobs if job.decision or job.reply]:
        _record(store, settings, unsent)
    return [
        ReceivedMessage.of(job.event, receipt=f"{job.run.delivery_id[:IDENTITY_LENGTH]}.{run_id}")
        for job in jobs
        if job.event and not job.decision
    ]


def answer(
    store: Store, settings: Settings, endpoint: Endpoint, receipts: Sequence[str], reply: Reply
) -> dict[str, str]:
    """Record the reply for each receipt that still holds. Returns their deliveries' ids."""
    ids = {receipt: delivery_id(receipt[:IDENTITY_LENGTH], endpoint.id) for receipt in receipts}
    rows = {
        f"{row['_id'][:IDENTITY_LENGTH]}.{row.get('run')}": row
        for row in store.delivery_queries.read(ids.values())
    }
    held = {receipt: id_ for receipt, id_ in ids.items() if receipt in rows}
    _reply(store, settings, [rows[receipt] for receipt in held], {endpoint.id: endpoint}, reply)
    return held


def time_out(
    store: Store, settings: Settings, rows: Sequence[DeliveryRow], endpoints: Mapping[str, Endpoint]
) -> None:
    """End claims that nobody has answered. Each is due again at once, having waited already."""
    unstarted = [row for row in rows if "run" not in row]  # Their server died in mid-request.
    store.deliveries.reset_if_expired(unstarted, store.clock.estimate())
    _reply(store, settings, [row for row in rows if "run" in row], endpoints, _TIMED_OUT)


def _claim(store: Store, settings: Settings, endpoint: Endpoint, limit: int) -> list[Claim]:
    queries, now = store.delivery_queries, store.clock.now()
    expired = queries.claims_of(endpoint.id, expired_at=now)
    time_out(store, settings, expired, {endpoint.id: endpoint})
    if not endpoint.is_active:
        return []
    for _ in range(_TRIES):  # Another consumer may claim the same deliveries first.
        now = store.clock.now()
        room = endpoint.max_concurrency - queries.count_claims_of(endpoint.id)
        rows = _first_due(store, endpoint, min(limit, room))
        if rows and endpoint.rate_limit:
            rows = rows[: store.allowances.take_messages(endpoint.id, len(rows), now)]
        if not rows:
            break
        token, until = new_token(now), now + timedelta(seconds=settings.claim_timeout)
        claims = [Claim(row["eventId"], row["_id"], token) for row in rows]
        if claims := store.deliveries.claim_if_ready(claims, store.clock.now(), until):
            # Of two requests that took the same room, at least the later one sees both here.
            excess = queries.count_claims_of(endpoint.id) - endpoint.max_concurrency
            kept = max(0, len(claims) - excess)
            store.deliveries.release_if_unstarted(claims[kept:])
            return claims[:kept]
    return []


def _first_due(store: Store, endpoint: Endpoint, limit: int) -> list[DeliveryRow]:
    """An endpoint for every tenant has a lane for each, and they get equal shares."""
    queries, now = store.delivery_queries, store.clock.now()
    if limit <= 0 or not (lanes := list(queries.due_lanes(now, [endpoint.id]))):
        return []
    lanes = random.sample(lanes, min(limit, len(lanes)))
    rows = queries.first_due(dict.fromkeys(lanes, ceil(limit / len(lanes))), now)[:limit]
    sizes = accumulate(row["size"] for row in rows)
    return rows[: max(1, sum(size <= MAX_PAYLOAD_BYTES for size in sizes))]


async def _render_some(jobs: Sequence[Job], renderers: Renderers) -> int:
    """Return how many are rendered. A template may be slow, and its output may be large."""
    count, size, deadline = 0, 0, time.monotonic() + _RENDER_SECONDS
    while count < len(jobs) and size < MAX_PAYLOAD_BYTES and time.monotonic() < deadline:
        some = jobs[count : count + min(count + 1, _RENDER_AT_ONCE)]
        size += sum(await asyncio.gather(*(render(renderers, job) for job in some)))
        count += len(some)
    return count


def _reply(
    store: Store,
    settings: Settings,
    rows: Sequence[DeliveryRow],
    endpoints: Mapping[str, Endpoint],
    reply: Reply,
) -> None:
    jobs, now = [], store.clock.estimate()
    for row in rows:
        run = to_run(row, row["run"], row["startedBy"], row["attempts"], row["startedAt"])
        job = Job(Claim(row["eventId"], row["_id"], run.token), run, 0, endpoints[run.endpoint_id])
        ended_at = min(now, row["claimExpiresAt"])
        job.reply, job.duration = reply, max(0, (ended_at - run.started_at).total_seconds())
        jobs.append(job)
    if jobs:
        _record(store, settings, jobs)


def _record(store: Store, settings: Settings, jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.reply and job.endpoint:
            job.decision = decide(job.run, job.reply, settings, job.endpoint.retry_schedule)
    record(store, settings, jobs, WORKER)
