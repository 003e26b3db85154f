"""Running a handler in the transaction that also marks its delivery DONE."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

from pymongo import AsyncMongoClient, MongoClient
from pymongo.errors import PyMongoError
from pymongo.results import UpdateResult

from outbox import ambient
from outbox.endpoints.transactions import OPTIONS, MongoUnavailable, Tries, lacks_sessions
from outbox.errors import ConfigurationError
from outbox.handlers import Handler, Reject
from outbox.logs import describe
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Write
from outbox.store.deliveries.attempts import attempt_document

COMMITTED = Reply(Outcome.SUCCEEDED, "committed", recorded=True)


class ClaimLost(Exception):
    """The delivery is no longer ours, so the handler's writes must not commit."""


class _DeliveryUnseen(Exception):
    """The handler's own client did not find the delivery. Only our client can tell why."""


class _Joining:
    def _get_bound_session(self) -> Any:
        """PyMongo asks this for an operation without a session.

        `session.bind()` would do the same, but also forbid the handler every other client.
        """
        session = ambient.current()
        if session is not None and session.client is self:
            return session
        return super()._get_bound_session()  # type: ignore[misc]


class JoiningClient(_Joining, MongoClient[Any]):
    """The client of a handler's session. A write that leaves out `session=` joins all the same."""


class AsyncJoiningClient(_Joining, AsyncMongoClient[Any]):
    """The same for async handlers."""


class Transaction:
    """The transaction of one attempt. The handler runs again after a conflict or an outage."""

    def __init__(
        self, store: Store, settings: Settings, worker: str, handler: Handler, job: Job
    ) -> None:
        self._store = store
        self._settings = settings
        self._worker = worker
        self._handler = handler
        self._job = job
        self._began = time.monotonic()
        self._tries = Tries()
        self._is_in_handler = False
        # A blocking call to make once the failed try has been rolled back.
        self._after_try: Callable[[], None] | None = None

    def run(self, client: MongoClient[Any]) -> Reply:
        db = client[self._store.collections.db.name]
        with client.start_session() as session:
            while True:
                with self._one_try(), session.start_transaction(**OPTIONS):
                    with ambient.joining(session), self._bound(session):
                        refuse_awaitable(self._handler.function(self._job.event, session))
                    for name, query, update, upsert in self._done(session.in_transaction):
                        self._check(db[name].update_one(query, update, upsert, session=session))
                    while True:
                        with self._tries.again_if_unanswered():
                            session.commit_transaction()
                            return COMMITTED
                if self._after_try:
                    self._after_try()
                time.sleep(self._tries.next_wait())

    async def run_async(self, client: AsyncMongoClient[Any]) -> Reply:
        db = client[self._store.collections.db.name]
        async with client.start_session() as session:
            while True:
                with self._one_try():
                    async with await session.start_transaction(**OPTIONS):
                        with ambient.joining(session):
                            async with self._bound(session):
                                await self._handler.function(self._job.event, session)
                        for name, query, update, upsert in self._done(session.in_transaction):
                            write = db[name].update_one(query, update, upsert, session=session)
                            self._check(await write)
                        while True:
                            with self._tries.again_if_unanswered():
                                await session.commit_transaction()
                                return COMMITTED
                if self._after_try:  # During an outage, this call would stall every other handler.
                    await asyncio.to_thread(self._after_try)
                await asyncio.sleep(self._tries.next_wait())

    @contextmanager
    def _one_try(self) -> Iterator[None]:
        """Swallow an error after which the transaction is to be tried again."""
        began, claim_timeout = time.monotonic(), self._settings.claim_timeout
        self._is_in_handler, self._after_try = True, None
        try:
            yield
        except _DeliveryUnseen:
            self._after_try = self._raise_why_unseen
        except Exception as error:
            if lacks_sessions(error):  # The runner gives the next attempt a new client.
                raise
            if not self._tries.may_repeat(error, in_user_code=self._is_in_handler):
                raise
            # Keeping the claim alive writes to the delivery, which conflicts with our DONE. So
            # after a try long enough for that, the claim must outlast the next one. After a
            # doubtful error, this write shows that our MongoDB answers.
            took = time.monotonic() - began
            if took > claim_timeout / 4 or self._tries.doubtful:
                self._after_try = partial(self._extend_claim, 2 * took + claim_timeout)

    def _bound(self, session: Any) -> Any:
        return session.bind(end_session=False) if self._handler.binds_session else nullcontext()

    def _extend_claim(self, seconds: float) -> None:
        job, now = self._job, time.monotonic()
        safe_until = max(job.safe_until, now + seconds)
        try:
            until = self._store.clock.now() + timedelta(seconds=safe_until - now)
            is_ours = self._store.deliveries.extend_if_running([job.run], until)
        except PyMongoError as error:
            raise MongoUnavailable(describe(error)) from error
        if not is_ours:
            raise ClaimLost
        job.safe_until = safe_until

    def _check(self, result: UpdateResult) -> None:
        if not result.matched_count and result.upserted_id is None:
            raise _DeliveryUnseen if self._handler.client else ClaimLost

    def _raise_why_unseen(self) -> None:
        self._extend_claim(0)  # This raises if the claim is lost.
        raise ConfigurationError(
            "the handler's client does not see its delivery, so it reaches another cluster "
            "than OUTBOX_MONGO_URL: one transaction cannot span two"
        )

    def _done(self, in_transaction: bool) -> list[Write]:
        self._is_in_handler = False
        if not in_transaction:
            raise Reject("the handler ended its transaction itself: leave that to the outbox")
        run = self._job.run
        attempt = attempt_document(run, COMMITTED, time.monotonic() - self._began, self._worker)
        done = self._store.deliveries.finish_in_transaction(run, self._store.clock.estimate())
        return [done, self._store.attempts.record_in_transaction(attempt)]


def refuse_awaitable(result: object) -> None:
    """A plain wrapper round an async function returns at once, with nothing done."""
    if hasattr(result, "__await__"):
        getattr(result, "close", lambda: None)()
        raise TypeError("the handler returned an awaitable: declare it with `async def`")
