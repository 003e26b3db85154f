"""Making one attempt, by whatever means the endpoint's kind calls for."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from pkgutil import resolve_name

from pymongo.errors import PyMongoError

from outbox.delivery.batches import Batches
from outbox.delivery.rendering import own_fault, render
from outbox.delivery.room import Room
from outbox.delivery.stalls import StallDetector
from outbox.endpoints.faults import NO_LIBRARY, missing_library
from outbox.endpoints.handler.isolation import IsolatedRunner
from outbox.endpoints.handler.runner import HandlerRunner
from outbox.endpoints.kinds import Sender, spec_of
from outbox.endpoints.transforms.renderers import Renderers
from outbox.handlers import Handler, handler_key
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.event import Event
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.store import Store
from outbox.tracing import delivery_span, record_reply


class Senders:
    """Make and use it on one event loop."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        worker: str,
        handlers: Mapping[str, Handler],
        room: Room,
    ) -> None:
        self._store = store
        self._settings = settings
        self._box = SecretBox.from_settings(settings)
        self._clock = store.clock
        self._handlers = handlers
        self._endpoints = store.endpoints
        self._room = room
        self._renderers = Renderers(room)
        self._batches = Batches(store, settings, self._send_out)
        self._senders: dict[str, Sender] = {}  # by class, since kinds may share one
        self._by_kind: dict[str, Sender] = {}
        self._sender_for(Kind.WEBHOOK)  # so that a bad proxy or CA file stops the worker's start
        self._runner = HandlerRunner(store, settings, worker, handlers)
        self._stalls = StallDetector()
        self._isolated = IsolatedRunner(settings, worker)

    async def render(self, job: Job) -> None:
        """Do what comes before the start: render the transform, and wait for the batch."""
        self._room.take_output(job, await render(self._renderers, job))
        if job.endpoint and "batch" in job.endpoint.options and job.event and not job.reply:
            await self._batches.join(job, job.endpoint, job.event)

    def dismiss(self, job: Job) -> None:
        self._batches.leave(job)

    async def send(self, job: Job, endpoint: Endpoint, event: Event) -> Reply | None:
        """Returns None if nothing was sent, and the claim is to be handed back."""
        try:
            with delivery_span(event, endpoint.name) as job.event:
                if reply := await self._send(job, endpoint, job.event):
                    record_reply(event, reply)
                return reply
        except Exception as error:
            return own_fault(event, error)

    async def close(self) -> None:
        self._stalls.close()
        self._isolated.close()
        await self._renderers.close()
        for sender in self._senders.values():
            await sender.close()
        await self._runner.close()
        await self._batches.close()

    def _sender_for(self, kind: str) -> Sender:
        path = spec_of(kind).sender
        if path not in self._senders:
            self._senders[path] = resolve_name(path)(self._settings, self._box)
        return self._by_kind.setdefault(kind, self._senders[path])

    async def _send(self, job: Job, endpoint: Endpoint, event: Event) -> Reply | None:
        if endpoint.kind is Kind.TASK:  # A worker has its own engine for these: see task_runner.py.
            from outbox.endpoints.task.execution import run_here

            return await asyncio.to_thread(
                run_here, self._store, self._settings, job.run, event.body
            )
        if "batch" in endpoint.options or job in self._batches:
            return await self._batches.send(job, endpoint, event)
        if endpoint.kind is not Kind.HANDLER:
            reply = await self._send_out(endpoint, event)
            await self._note_problem(endpoint, reply)
            return reply
        key = handler_key(endpoint.tenant, endpoint.name)
        if key not in self._handlers:
            summary = "this worker lacks the handler: give every worker the same OUTBOX_HANDLERS"
            return Reply(Outcome.UNAVAILABLE, summary)
        place = self._isolated if self._isolated.is_needed(key, job) else self._runner
        return await place.call(key, job)

    async def _send_out(self, endpoint: Endpoint, event: Event) -> Reply:
        if (sender := self._by_kind.get(endpoint.kind)) is None:
            library = spec_of(endpoint.kind).requires
            if library and (missing := missing_library(*library)):
                return missing
            sender = self._sender_for(endpoint.kind)
        stalls = self._stalls.count()
        reply = await sender.send(endpoint, event, self._clock.estimate())
        unanswered = reply.outcome is Outcome.FAILED and reply.status_code is None
        if unanswered and self._stalls.count() > stalls:
            return Reply(Outcome.UNAVAILABLE, f"{reply.summary}, while the worker stood still")
        return reply

    async def _note_problem(self, endpoint: Endpoint, reply: Reply) -> None:
        """A missing library costs no attempt, so only this keeps the endpoint from seeming well."""
        problem = reply.error if reply.summary == NO_LIBRARY else None
        if problem != endpoint.problem:
            with suppress(PyMongoError):  # the next attempt tries again
                await asyncio.to_thread(self._endpoints.note_problem, endpoint.id, problem)
