"""Running a handler in the transaction that also marks its delivery DONE."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from celery import signals
from pymongo import AsyncMongoClient, MongoClient, ReadPreference, WriteConcern
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.client_session import ClientSession
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern
from pymongo.results import UpdateResult

from outbox import ambient
from outbox.errors import ConfigurationError
from outbox.handlers import Handler, Reject
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Write
from outbox.store.deliveries.attempts import attempt_document

COMMITTED = Reply(Outcome.SUCCEEDED, "committed", recorded=True)
_OPTIONS: dict[str, Any] = {
    "read_concern": ReadConcern("snapshot"),
    "write_concern": WriteConcern("majority"),
    "read_preference": ReadPreference.PRIMARY,
}
_NO_SUCH_TRANSACTION = 251
# A failover aborts one try. This many aborts in a row are the handler's own doing.
_MAX_ABORTS = 3


class TransactionAborted(Exception):
    """MongoDB keeps aborting the transaction. The attempt records this name and message."""


class OtherClusterFailed(Exception):
    """The handler raised the cause while our MongoDB answered. The driver must not retry it."""


class ClaimLost(Exception):
    """The delivery is no longer ours, so the handler's writes must not commit."""


class TaskInTransaction(BaseException):
    """Celery logs and drops an `Exception` that a signal's receiver raises, but not this."""


def _refuse_task(sender: str, **_: Any) -> None:
    if ambient.current() is not None:
        raise TaskInTransaction(
            f"the task {sender} would run even if this transaction rolled back, and again for "
            "each retry: call outbox.enqueue(task.s(...)) in place of .delay()"
        )


signals.before_task_publish.connect(_refuse_task)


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
    """The transaction of one attempt. The driver runs the handler again after a write conflict."""

    def __init__(
        self, store: Store, settings: Settings, worker: str, handler: Handler, job: Job
    ) -> None:
        self._store = store
        self._settings = settings
        self._worker = worker
        self._handler = handler
        self._job = job
        self._began = time.monotonic()
        self._try_began: float | None = None
        self._aborts = 0  # in a row
        self._connection_failures = 0  # in a row, while our MongoDB answered

    def run(self, client: MongoClient[Any]) -> Reply:
        def body(session: ClientSession) -> None:
            with self._one_try():
                with self._in_handler(), ambient.joining(session), self._bound(session):
                    refuse_awaitable(self._handler.function(self._job.event, session))
                db = client[self._store.collections.db.name]
                for name, query, update, upsert in self._done(session.in_transaction):
                    self._check(db[name].update_one(query, update, upsert, session=session))

        with client.start_session() as session:
            while True:
                with self._again_if_aborted():
                    session.with_transaction(body, **_OPTIONS)
                    return COMMITTED

    async def run_async(self, client: AsyncMongoClient[Any]) -> Reply:
        async def body(session: AsyncClientSession) -> None:
            with self._one_try():
                with self._in_handler(), ambient.joining(session):
                    async with self._bound(session):
                        await self._handler.function(self._job.event, session)
                db = client[self._store.collections.db.name]
                for name, query, update, upsert in self._done(session.in_transaction):
                    self._check(await db[name].update_one(query, update, upsert, session=session))

        async with client.start_session() as session:
            while True:
                with self._again_if_aborted():
                    await session.with_transaction(body, **_OPTIONS)
                    return COMMITTED

    @contextmanager
    def _one_try(self) -> Iterator[None]:
        """The driver takes every abort for a passing fault, which would cost no attempt, ever."""
        aborts, self._aborts = self._aborts, 0
        self._before_try()
        try:
            yield
        except OperationFailure as error:
            if error.code == _NO_SUCH_TRANSACTION:
                self._aborts = aborts + 1
            if self._aborts < _MAX_ABORTS:
                raise
            raise TransactionAborted(
                f"MongoDB aborted it {_MAX_ABORTS} times in a row. The handler must not catch a "
                "write's error, such as a duplicate key, nor outlast the transaction's lifetime"
            ) from error

    @contextmanager
    def _again_if_aborted(self) -> Iterator[None]:
        """The driver gives up after two minutes, which a slow handler uses up in fewer tries."""
        try:
            yield
        except PyMongoError:
            if not (self._aborts or self._connection_failures):
                raise

    def _bound(self, session: Any) -> Any:
        return session.bind(end_session=False) if self._handler.binds_session else nullcontext()

    @contextmanager
    def _in_handler(self) -> Iterator[None]:
        """Tell an outage of our MongoDB, which costs no attempt, from one of some other cluster.

        The driver labels the errors of any transaction. So a labelled one may be a blip on our own
        connection, and counts only when it keeps coming.
        """
        failures, self._connection_failures = self._connection_failures, 0
        try:
            yield
        except ConnectionFailure as error:
            self._extend_claim(self._settings.claim_timeout)  # raises if our MongoDB is away
            if error.has_error_label("TransientTransactionError") and failures + 1 < _MAX_ABORTS:
                self._connection_failures = failures + 1
                raise
            raise OtherClusterFailed from error

    def _before_try(self) -> None:
        """Keeping the claim alive writes to the delivery, which conflicts with our DONE.

        So after a try long enough for that, extend the claim to outlast the next one.
        """
        now, claim_timeout = time.monotonic(), self._settings.claim_timeout
        took, self._try_began = now - (self._try_began or now), now
        if took > claim_timeout / 4:
            self._extend_claim(2 * took + claim_timeout)

    def _extend_claim(self, seconds: float) -> None:
        job, now = self._job, time.monotonic()
        safe_until = max(job.safe_until, now + seconds)
        until = self._store.clock.now() + timedelta(seconds=safe_until - now)
        if not self._store.deliveries.extend_if_running([job.run], until):
            raise ClaimLost
        job.safe_until = safe_until

    def _check(self, result: UpdateResult) -> None:
        if result.matched_count or result.upserted_id is not None:
            return
        if self._handler.client:
            self._extend_claim(0)
            raise ConfigurationError(
                "the handler's client does not see its delivery, so it reaches another cluster "
                "than OUTBOX_MONGO_URL: one transaction cannot span two"
            )
        raise ClaimLost

    def _done(self, in_transaction: bool) -> list[Write]:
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
