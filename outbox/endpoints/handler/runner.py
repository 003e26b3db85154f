"""Calling Python handlers, off the loop that sends webhooks and keeps claims alive."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Mapping
from typing import Any

from pymongo import AsyncMongoClient, MongoClient
from pymongo.errors import ConnectionFailure, PyMongoError

from outbox.endpoints.handler.transaction import ClaimLost, Transaction, refuse_awaitable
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
_TRANSIENT_LABELS = ("TransientTransactionError", "UnknownTransactionCommitResult")


class HandlerRunner:
    """Plain handlers run on threads, and async ones share a loop of their own."""

    def __init__(
        self, store: Store, settings: Settings, worker: str, handlers: Mapping[str, Handler]
    ) -> None:
        self._store = store
        self._settings = settings
        self._worker = worker
        self._handlers = handlers
        self._threads = DaemonThreads("outbox-handler")
        self._loop: LoopThread | None = None
        # Handlers get clients of their own, since OUTBOX_MONGO_TIMEOUT must not limit them.
        self._url = settings.mongo_url.get_secret_value()
        self._app_name = handler_app_name(worker)
        self._client: MongoClient[Any] | None = None
        self._async_client: AsyncMongoClient[Any] | None = None
        self._lock = threading.Lock()

    async def call(self, key: str, job: Job) -> Reply:
        handler = self._handlers[key]
        if handler.is_async:
            self._loop = self._loop or LoopThread("outbox-async-handlers")
            work = self._loop.submit(self._await(handler, job))
        else:
            work = self._threads.submit(contextvars.copy_context().run, self._call, handler, job)
        try:
            async with asyncio.timeout(self._settings.handler_timeout):
                return await asyncio.wrap_future(work)
        except TimeoutError:
            limit = f"{self._settings.handler_timeout:g}s (OUTBOX_HANDLER_TIMEOUT)"
            return Reply(Outcome.FAILED, f"the handler did not return within {limit}")

    async def close(self) -> None:
        if self._client is not None:
            await asyncio.wrap_future(self._threads.submit(self._client.close))
        if self._loop is not None:
            if self._async_client is not None:
                await asyncio.wrap_future(self._loop.submit(self._async_client.close()))
            self._loop.stop()

    def _call(self, handler: Handler, job: Job) -> Reply:
        try:
            if not handler.transactional:
                refuse_awaitable(handler.function(job.event))
                return _RETURNED
            with self._lock:
                if self._client is None:
                    self._client = MongoClient(self._url, appname=self._app_name)
            return self._transaction(handler, job).run(self._client)
        except BaseException as error:  # sys.exit() in a handler is a failure like any other
            return _reply_to(error, handler, job)

    async def _await(self, handler: Handler, job: Job) -> Reply:
        try:
            if not handler.transactional:
                await handler.function(job.event)
                return _RETURNED
            if self._async_client is None:
                self._async_client = AsyncMongoClient(self._url, appname=self._app_name)
            return await self._transaction(handler, job).run_async(self._async_client)
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return _reply_to(error, handler, job)

    def _transaction(self, handler: Handler, job: Job) -> Transaction:
        return Transaction(self._store, self._settings, self._worker, handler, job)


def _reply_to(error: BaseException, handler: Handler, job: Job) -> Reply:
    if isinstance(error, Retry):
        summary = "the handler asked for a retry"
        return Reply(Outcome.DECLINED, summary, str(error), retry_after=error.after)
    if isinstance(error, Reject):
        return Reply(Outcome.REJECTED, "the handler rejected it", str(error))
    if isinstance(error, ClaimLost):
        return Reply(Outcome.UNAVAILABLE, "the claim was lost, so nothing was committed")
    if handler.transactional and _is_outage(error):
        return Reply(Outcome.UNAVAILABLE, "MongoDB could not finish it", describe(error))
    fields = {"eventId": job.claim.event_id, "endpoint": handler.name, "attempt": job.run.attempt}
    log.warning("the handler %s raised", handler.path, exc_info=error, extra=fields)
    return Reply(Outcome.FAILED, type(error).__name__, str(error))


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, ConnectionFailure) or (
        isinstance(error, PyMongoError) and any(map(error.has_error_label, _TRANSIENT_LABELS))
    )
