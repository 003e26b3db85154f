"""Calling Python handlers, off the loop that sends webhooks and keeps claims alive."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from pymongo import AsyncMongoClient, MongoClient
from pymongo.errors import ConnectionFailure, PyMongoError

from outbox.endpoints.handler.releases import Declaration, better_suited, declaration_of, in_force
from outbox.endpoints.handler.transaction import (
    AsyncJoiningClient,
    ClaimLost,
    JoiningClient,
    Transaction,
    refuse_awaitable,
)
from outbox.endpoints.transactions import MongoUnavailable, lacks_sessions
from outbox.errors import ConfigurationError
from outbox.handlers import Handler, Reject, Retry
from outbox.logs import describe
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.abandoned import handler_app_name
from outbox.threads import DaemonThreads, LoopThread

log = logging.getLogger(__name__)

_RETURNED = Reply(Outcome.SUCCEEDED, "returned")
_ANSWER_SECONDS = 1.0


class HandlerRunner:
    """Plain handlers run on threads, and async ones share a loop of their own."""

    def __init__(
        self, store: Store, settings: Settings, worker: str, handlers: Mapping[str, Handler]
    ) -> None:
        self._store = store
        self._settings = settings
        self._worker = worker
        self._handlers = handlers
        self._declarations: dict[str, Declaration] = {}
        self._threads = DaemonThreads("outbox-handler")
        self._loop: LoopThread | None = None
        # Handlers get clients of their own, since OUTBOX_MONGO_TIMEOUT must not limit them.
        self._client_arguments = settings.mongo_arguments(appname=handler_app_name(worker))
        self._client: MongoClient[Any] | None = None
        self._async_client: AsyncMongoClient[Any] | None = None
        # The application's own clients, by the `client=` function that gave each.
        self._their_clients: dict[Callable[[], Any], Any] = {}
        self._lock, self._async_lock = threading.Lock(), asyncio.Lock()

    async def call(self, key: str, job: Job) -> Reply | None:
        """Return once the call has ended, so that it holds its ordering key and its cap until then.

        Return None if the claim is to be handed back, for a worker of another release.
        """
        handler = self._handlers[key]
        if others := self._better_suited(key, job):
            return _leave_to(others)
        own = job.endpoint.timeout if job.endpoint else None
        seconds = own or self._settings.handler_timeout
        limit = f"{seconds:g}s ({'its timeout' if own else 'OUTBOX_HANDLER_TIMEOUT'})"
        deadline = time.monotonic() + seconds
        ended = asyncio.wrap_future(self._start(handler, job, seconds))
        try:
            await asyncio.wait([ended], timeout=seconds)
            if not ended.done():
                _warn_overdue(handler, job, limit)
            elif reply := ended.result():
                return reply
            was_held_up = handler.transactional and await self._is_outage(deadline)
            if reply := await ended:
                return reply
        finally:
            ended.cancel()
        summary = f"the handler did not return within {limit}"
        if was_held_up:
            return Reply(Outcome.UNAVAILABLE, f"{summary}, while MongoDB or the worker stood still")
        return Reply(Outcome.FAILED, summary)

    async def close(self) -> None:
        if self._client is not None:
            await asyncio.wrap_future(self._threads.submit(self._client.close))
        if self._async_client is not None:
            close = self._async_client.close()
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(close, self._client_loop))
        if self._loop is not None:
            self._loop.stop()

    def _start(self, handler: Handler, job: Job, seconds: float) -> Future[Reply | None]:
        """The result is None if an async handler was cancelled after `seconds`."""
        if not handler.is_async:
            return self._threads.submit(contextvars.copy_context().run, self._call, handler, job)
        work = self._await_within(seconds, handler, job)
        if handler.loop:
            return asyncio.run_coroutine_threadsafe(work, handler.loop)
        self._loop = self._loop or LoopThread("outbox-async-handlers")
        return self._loop.submit(work)

    async def _is_outage(self, deadline: float) -> bool:
        """Whether MongoDB's answer fails to come right after a handler's deadline."""
        answer = asyncio.wrap_future(self._threads.submit(self._store.clock.ask))
        try:
            await asyncio.wait_for(answer, deadline + _ANSWER_SECONDS - time.monotonic())
        except (TimeoutError, PyMongoError):
            return True
        return False

    def _better_suited(self, key: str, job: Job) -> list[Declaration]:
        if job.endpoint is None or job.event is None or len(job.endpoint.declarations) < 2:
            return []
        if key not in self._declarations:
            self._declarations[key] = declaration_of(self._handlers[key])
        own, stored = self._declarations[key], job.endpoint.declarations
        return better_suited(own, stored, job.event, job.run.created_at)

    def _call(self, handler: Handler, job: Job) -> Reply:
        try:
            with handler.around():
                client = self._client_for(handler)
                if handler.transactional:
                    return self._transaction(handler, job).run(client)
                refuse_awaitable(handler.function(job.event))
                return _RETURNED
        except BaseException as error:  # sys.exit() in a handler is a failure like any other
            if lacks_sessions(error):  # The connection that does so stays in the client's pool.
                self._client = None
            return _reply_to(error, handler, job)

    async def _await_within(self, seconds: float, handler: Handler, job: Job) -> Reply | None:
        try:
            async with asyncio.timeout(seconds):
                return await self._await(handler, job)
        except TimeoutError:
            return None

    async def _await(self, handler: Handler, job: Job) -> Reply:
        try:
            client = await self._async_client_for(handler)
            if handler.transactional:
                return await self._transaction(handler, job).run_async(client)
            await handler.function(job.event)
            return _RETURNED
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if lacks_sessions(error):
                self._async_client = None
            return _reply_to(error, handler, job)

    def _client_for(self, handler: Handler) -> Any:
        if handler.client and handler.client in self._their_clients:
            return self._their_clients[handler.client]
        with self._lock:
            if handler.client:
                if handler.client not in self._their_clients:
                    with _connecting(handler):
                        self._keep(handler, handler.client, handler.client(), MongoClient)
                return self._their_clients[handler.client]
            if (client := self._client) is None and handler.transactional:
                client = self._client = JoiningClient(**self._client_arguments)
            return client

    async def _async_client_for(self, handler: Handler) -> Any:
        if handler.client:
            async with self._async_lock:
                if handler.client not in self._their_clients:
                    with _connecting(handler):
                        made = handler.client()
                        client = await made if inspect.isawaitable(made) else made
                    self._keep(handler, handler.client, client, AsyncMongoClient)
            return self._their_clients[handler.client]
        if handler.transactional and self._async_client is None:
            self._async_client = AsyncJoiningClient(**self._client_arguments)
            self._client_loop = asyncio.get_running_loop()
        return self._async_client

    def _keep(self, handler: Handler, source: Callable[[], Any], client: Any, kind: type) -> None:
        if not isinstance(client, kind):
            raise ConfigurationError(
                f"client= of {handler.path} gave a {type(client).__name__}: a plain handler needs "
                "PyMongo's MongoClient, and an async one its AsyncMongoClient, which replaces Motor"
            )
        self._their_clients[source] = client

    def _transaction(self, handler: Handler, job: Job) -> Transaction:
        return Transaction(self._store, self._settings, self._worker, handler, job)


def _leave_to(others: list[Declaration]) -> Reply | None:
    if any("absentSince" not in one for one in others):
        return None
    if in_force(others):
        return Reply(Outcome.UNAVAILABLE, "it waits for a worker of the release that declares it")
    summary = "the handler no longer asks for this event: declare its key again and replay it"
    return Reply(Outcome.REJECTED, summary)


def _warn_overdue(handler: Handler, job: Job, limit: str) -> None:
    message = "the handler %s has not returned within %s: its ordering key waits until it ends"
    fields = {"eventId": job.claim.event_id, "endpoint": handler.name}
    log.warning(message, handler.path, limit, extra=fields)


def _reply_to(error: BaseException, handler: Handler, job: Job) -> Reply:
    if isinstance(error, Retry):
        summary = "the handler asked for a retry"
        return Reply(Outcome.DECLINED, summary, str(error), retry_after=error.after)
    if isinstance(error, Reject):
        return Reply(Outcome.REJECTED, "the handler rejected it", str(error))
    if isinstance(error, ClaimLost):
        return Reply(Outcome.UNAVAILABLE, "the claim was lost, so nothing was committed")
    if isinstance(error, MongoUnavailable) or (handler.transactional and lacks_sessions(error)):
        return Reply(Outcome.UNAVAILABLE, "MongoDB could not finish it", str(error))
    fields = {"eventId": job.claim.event_id, "endpoint": handler.name, "attempt": job.run.attempt}
    log.warning("the handler %s raised", handler.path, exc_info=error, extra=fields)
    return Reply(Outcome.FAILED, type(error).__name__, str(error))


@contextmanager
def _connecting(handler: Handler) -> Iterator[None]:
    """A `client=` function may talk to our MongoDB, as `init_beanie` does."""
    try:
        yield
    except ConnectionFailure as error:
        if handler.transactional:
            raise MongoUnavailable(describe(error)) from error
        raise
