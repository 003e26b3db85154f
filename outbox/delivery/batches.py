"""Gathers a webhook's deliveries in a worker, and sends several in one request.

A delivery joins a batch before its start, so until its request begins it can still be cancelled,
paused or erased. The poller lets a full batch through for each place under the cap. Since those
deliveries spread over the workers, the requests are counted in MongoDB: see `Allowances`.

A request that fails may have failed for one event's sake. Its deliveries come back in batches a
tenth as large, and only an attempt that a delivery makes alone can count against it.
"""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from pydantic import TypeAdapter
from pymongo.errors import PyMongoError

from outbox.endpoints.redaction import Redactor
from outbox.endpoints.webhook.request import credentials_in
from outbox.model.delivery import new_token
from outbox.model.durations import to_seconds
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.job import Job
from outbox.model.message import Message
from outbox.model.reply import Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.threads import DaemonThreads

ROUTING_KEY = "outbox.batch"

_to_json = partial(TypeAdapter(Message).dump_json, by_alias=True)
_BODY = b'{"events":[%b]}'
_SHRINK_BY = 10
_ASK_EVERY_SECONDS = 0.05
_LONGEST_QUEUEING_SECONDS = 60.0  # After this long, others have better use for a batch's slots.
_START_SECONDS = 5.0  # A request that is granted must begin within this time.


@dataclass(eq=False)
class _Batch:
    endpoint: Endpoint
    limit: int
    size: int = len(_BODY % b"") - 1  # Each member adds its message and a comma.
    members: set[str] = field(default_factory=set)  # These are ids of deliveries.
    is_full: asyncio.Event = field(default_factory=asyncio.Event)
    may_start: asyncio.Event = field(default_factory=asyncio.Event)
    request_id: str = ""
    begin_by: float = 0.0
    events: list[Event] = field(default_factory=list)  # These have started.
    request: asyncio.Task[Reply] | None = None


class Batches:
    """Make and use it on one event loop."""

    def __init__(
        self, store: Store, settings: Settings, send: Callable[[Endpoint, Event], Awaitable[Reply]]
    ) -> None:
        self._store, self._settings, self._send = store, settings, send
        self._filling: dict[tuple[str, int], _Batch] = {}  # by endpoint id and limit
        self._queues: dict[str, deque[_Batch]] = {}  # These wait for a request, by endpoint id.
        self._joined: dict[str, _Batch] = {}  # by delivery id
        self._tasks: set[asyncio.Future[None]] = set()
        self._threads = DaemonThreads("outbox-batch")
        self._request_ended = asyncio.Event()

    def __contains__(self, job: Job) -> bool:
        return job.run.delivery_id in self._joined

    async def join(self, job: Job, endpoint: Endpoint, event: Event) -> None:
        """Wait until the job's batch may start. Call `leave` once the job has ended."""
        options, run = endpoint.options["batch"], job.run
        limit = max(1, options["size"] // _SHRINK_BY ** min(run.failures + run.own_faults, 9))
        size = len(_to_json(Message.of(event))) + 1
        batch = self._filling.get((endpoint.id, limit))
        if batch is None or batch.size + size > options["bytes"]:
            if batch:
                self._close(batch)
            batch = self._filling[endpoint.id, limit] = _Batch(endpoint, limit)
            self._keep(self._gather(batch, to_seconds(options["wait"])))
        batch.members.add(run.delivery_id)
        batch.size += size
        self._joined[run.delivery_id] = batch
        # No more can come while a circuit is open, since its probe is a single delivery.
        if len(batch.members) == limit or endpoint.probe_at:
            self._close(batch)
        await batch.may_start.wait()

    async def send(self, job: Job, endpoint: Endpoint, event: Event) -> Reply | None:
        """Call it for all of a batch's started jobs together. None hands the claim back."""
        batch = self._joined.get(job.run.delivery_id)
        if not (batch and "batch" in endpoint.options and time.monotonic() < batch.begin_by):
            return None
        batch.events.append(event)
        if batch.request:
            job.counted = True  # The endpoint's health counts requests.
        else:  # The task begins after those of the jobs that were started with this one.
            batch.request = asyncio.create_task(self._request(batch, endpoint))
        return await batch.request

    def leave(self, job: Job) -> None:
        if batch := self._joined.pop(job.run.delivery_id, None):
            batch.members.remove(job.run.delivery_id)
            if batch.request_id and not batch.members:
                self._keep(self._end_request(batch))

    async def close(self) -> None:
        """Call it after all jobs have left."""
        for batch in list(self._filling.values()):
            self._close(batch)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _close(self, batch: _Batch) -> None:
        if not batch.is_full.is_set():
            batch.is_full.set()
            del self._filling[batch.endpoint.id, batch.limit]

    async def _gather(self, batch: _Batch, wait: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(batch.is_full.wait(), wait)
        # It goes on filling while it waits for its request.
        queue = self._queues.setdefault(batch.endpoint.id, deque())
        queue.append(batch)
        give_up_at = time.monotonic() + _LONGEST_QUEUEING_SECONDS
        try:
            while queue[0] is not batch:
                await queue[queue.index(batch) - 1].may_start.wait()
            while batch.members and time.monotonic() < give_up_at and not batch.request_id:
                await self._ask_for_request(batch)
        finally:
            self._close(batch)
            queue.remove(batch)
            if not queue:
                del self._queues[batch.endpoint.id]
            batch.may_start.set()
        if batch.request_id and not batch.members:
            await self._end_request(batch)

    async def _ask_for_request(self, batch: _Batch) -> None:
        store, endpoint = self._store, batch.endpoint
        began, now, wait = time.monotonic(), store.clock.estimate(), 0.0
        seconds = _START_SECONDS + (endpoint.timeout or self._settings.request_timeout)
        request_id, ended = new_token(now), self._request_ended
        with suppress(PyMongoError):
            begin = partial(store.allowances.begin_request, endpoint.id, request_id, now, seconds)
            is_granted, wait = await asyncio.wrap_future(self._threads.submit(begin))
            if is_granted:
                batch.request_id, batch.begin_by = request_id, began + _START_SECONDS
                return
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), min(wait, 1) or _ASK_EVERY_SECONDS)

    async def _end_request(self, batch: _Batch) -> None:
        end = partial(self._store.allowances.end_request, batch.endpoint.id, batch.request_id)
        with suppress(PyMongoError):  # Then the request counts until its time is over.
            await asyncio.wrap_future(self._threads.submit(end))
        self._request_ended.set()
        self._request_ended = asyncio.Event()

    async def _request(self, batch: _Batch, endpoint: Endpoint) -> Reply:
        events, batch.events, batch.begin_by = batch.events, [], 0
        ids = " ".join(sorted(event.webhook_id for event in events))
        whole = Event(
            event_id=f"batch_{hashlib.sha256(ids.encode()).hexdigest()[:32]}",
            routing_key=ROUTING_KEY,
            body=_BODY % b",".join(_to_json(Message.of(event)) for event in events),
        )
        reply = await self._send(endpoint, whole)
        if len(events) > 1:  # Each event would keep a response that may quote any other.
            return replace(reply, excerpt="", is_shared=True)
        redact = Redactor(credentials_in(events[0].headers))
        return replace(reply, excerpt=redact.cut_short(reply.excerpt))

    def _keep(self, work: Awaitable[None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
