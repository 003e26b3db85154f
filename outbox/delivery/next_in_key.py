"""The worker that finishes a delivery with an ordering key starts the next of that key itself.

A line is the deliveries of one key to one endpoint, and its head is the one whose turn it is.
Starting the successor here saves each ordered event a round through the poller and the broker. It
has its own fenced start and attempt, and takes over the head's slots and place under the cap.
"""

import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate

from outbox.delivery.starting import load_events, needs_preparing, ready_to_send
from outbox.model.delivery import DONE, Claim, new_token, slots_for
from outbox.model.endpoint import Kind
from outbox.model.job import Job
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import DeliveryRow, to_run

# If a worker has one line, with a quick endpoint, it reads this many of the line's deliveries at
# once, and trusts what it read for this many seconds.
_READ_AHEAD = 10
READ_AHEAD_SECONDS = 0.04


def may_start_next(job: Job, settings: Settings) -> bool:
    """Rates and probes are the poller's to grant, and preparing must come before the start."""
    now, endpoint = time.monotonic(), job.endpoint
    return (
        job.run.line is not None
        and job.decision == DONE
        and endpoint is not None
        and endpoint.kind is not Kind.TASK  # The next task may be for another queue.
        and not (endpoint.rate_limit or needs_preparing(endpoint))
        and endpoint.probe_at is None
        and not job.lost
        and now < min(job.turn_ends, job.safe_until - settings.claim_timeout / 3)
    )


def has_read_ahead(heads: Sequence[Job]) -> bool:
    """Whether `plan_successors` can do without MongoDB."""
    is_fresh = time.monotonic() - heads[0].read_at < READ_AHEAD_SECONDS
    return len(heads) == 1 and bool(heads[0].behind) and is_fresh


def plan_successors(store: Store, settings: Settings, heads: Sequence[Job]) -> None:
    """Set `successor` on each head whose next delivery is due and no larger."""
    queries, head = store.delivery_queries, heads[0]
    began, token = time.monotonic(), new_token(store.clock.now())

    def plan(head: Job, rows: Sequence[DeliveryRow]) -> Job | None:
        row, now = rows[0], store.clock.estimate()
        slots = slots_for(row.get("size", 0), settings.worker_bytes, settings.worker_slots)
        if row["dueAt"] > now or slots > head.slots:
            return None
        run = to_run(row, token, token, row["attempts"] + 1, now)
        claim = Claim(row["eventId"], row["_id"], token)
        head.successor = job = Job(claim, run, began + settings.claim_timeout, slots=slots)
        job.read_at, job.turn_ends = began, head.turn_ends
        room = slots * settings.worker_bytes / settings.worker_slots
        sizes = accumulate(one.get("size", room) for one in rows)
        job.behind = rows[1 : sum(size <= room for size in sizes)]
        return job

    if has_read_ahead(heads):
        if job := plan(head, head.behind):
            job.read_at, job.endpoint, job.events = head.read_at, head.endpoint, head.events
    elif len(heads) == 1 and head.run.line and head.duration < READ_AHEAD_SECONDS:
        if rows := queries.first_in_line(head.run.line, _READ_AHEAD):
            plan(head, rows)
    else:
        by_line = {job.run.line: job for job in heads if job.run.line}
        for row in queries.next_in_lines(by_line):
            plan(by_line[row["line"]], [row])


def start_successors(
    store: Store, settings: Settings, heads: Sequence[Job], worker: str
) -> list[Job]:
    """Finish the heads, and return the successors that were started."""
    jobs = [head.successor for head in heads if head.successor]
    if not jobs:
        return []
    done, runs = [head.run for head in heads], [job.run for job in jobs]
    until = runs[0].started_at + timedelta(seconds=settings.claim_timeout)
    finish_and_start = partial(store.deliveries.finish_and_start_next, done, runs, worker, until)
    if jobs[0].events is not None:
        return ready_to_send(jobs, finish_and_start(), jobs[0].events, store.clock.estimate())
    ours, events, endpoints = store.overlap(
        finish_and_start,
        lambda: load_events(store, runs, jobs[0].behind),
        lambda: store.endpoints.load({run.endpoint_id for run in runs}),
    )
    for head, job in zip(heads, jobs, strict=True):
        job.endpoint = endpoints.get(job.run.endpoint_id)
        job.events = events if job.behind else None
        if job.endpoint and head.endpoint and job.endpoint.revision != head.endpoint.revision:
            job.turn_ends = 0  # Its cap may be lower now, which only the poller can apply.
    return ready_to_send(jobs, ours, events, store.clock.estimate())
