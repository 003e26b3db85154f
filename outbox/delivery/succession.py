"""The worker that ends the head of a line starts the next delivery itself.

That saves each ordered event a round through the poller and the broker. The successor has its own
fenced start and its own attempt, and takes over its predecessor's slots and place under the cap.
"""

import time
from collections.abc import Sequence
from datetime import timedelta

from outbox.delivery.starting import load_events, ready_to_send
from outbox.model.delivery import DONE, Claim, new_token, slots_for
from outbox.model.job import Job
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import to_run


def may_go_on(job: Job, settings: Settings) -> bool:
    """Rates and probes are the poller's to grant, so a line that has either goes back to it."""
    now, endpoint = time.monotonic(), job.endpoint
    return (
        job.run.line is not None
        and job.decision == DONE
        and endpoint is not None
        and not endpoint.rate_limit
        and endpoint.probe_at is None
        and not job.lost
        and now < min(job.turn_ends, job.safe_until - settings.claim_timeout / 3)
    )


def plan_successors(store: Store, settings: Settings, heads: Sequence[Job]) -> None:
    """Set `successor` on each head whose next delivery is due and no larger."""
    read_at, now = time.monotonic(), store.clock.now()
    by_line = {job.run.line: job for job in heads if job.run.line}
    token = new_token(now)
    for row in store.delivery_queries.next_in_lines(by_line):
        head = by_line[row["line"]]
        slots = slots_for(row.get("size", 0), settings.worker_bytes, settings.worker_slots)
        if row["dueAt"] <= now and slots <= head.slots:
            run = to_run(row, token, token, row["attempts"] + 1, now)
            claim = Claim(row["eventId"], row["_id"], token)
            head.successor = job = Job(claim, run, read_at + settings.claim_timeout, slots=slots)
            job.read_at, job.turn_ends = read_at, head.turn_ends


def start_successors(
    store: Store, settings: Settings, heads: Sequence[Job], worker: str
) -> list[Job]:
    """Finish the heads, and return the successors that were started."""
    jobs = [head.successor for head in heads if head.successor]
    if not jobs:
        return []
    done, runs = [head.run for head in heads], [job.run for job in jobs]
    until = runs[0].started_at + timedelta(seconds=settings.claim_timeout)
    ours, events, endpoints = store.overlap(
        lambda: store.deliveries.pass_on_if_running(done, runs, worker, until),
        lambda: load_events(store, jobs),
        lambda: store.endpoints.load({run.endpoint_id for run in runs}),
    )
    for head, job in zip(heads, jobs, strict=True):
        job.endpoint = (endpoints or {}).get(job.run.endpoint_id)
        if job.endpoint and head.endpoint and job.endpoint.revision != head.endpoint.revision:
            job.turn_ends = 0  # Its cap may be lower now, which only the poller can apply.
    return ready_to_send(jobs, ours, events or {}, store.clock.estimate())
