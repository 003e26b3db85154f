"""`transaction`: writes that commit once, together with the task's result.

The commit comes when the task's function returns, and stores its result. If the worker dies
afterwards, the next run skips the function and goes on with that result. So the chain's next step
and the result backend get the right value, and nothing is written twice.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery import exceptions
from kombu import serialization
from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.client_session import ClientSession
from pymongo.errors import DuplicateKeyError, PyMongoError
from pymongo.read_concern import ReadConcern

import outbox.endpoints.handler.transaction  # noqa: F401  It refuses `.delay()` in a transaction.
from outbox import ambient
from outbox.endpoints.task.execution import Execution, running
from outbox.endpoints.task.outages import persist
from outbox.errors import ConfigurationError
from outbox.model.backoff import backoff

_CONFLICT_WAIT = (0.005, 1.0)
# After this long the task gives up its place in the pool, and waits in MongoDB for another try.
_TRY_FOR = 120.0
_NO_SUCH_TRANSACTION = 251
# A failover aborts one try. This many aborts are the task's own doing.
_MAX_ABORTS = 3


class _TryAgain(BaseException):
    """Not an `Exception`, so that `autoretry_for` spends no retry on it."""


@contextmanager
def transaction(client: MongoClient[Any]) -> Iterator[ClientSession]:
    """Give an enqueued task a session whose writes commit when the task returns, exactly once.

    If the task raises, they are rolled back. After a write conflict the task's function is called
    again. `client` must reach the outbox's own cluster.
    """
    execution = running.get()
    if execution is None or not execution.entered or execution.session:
        raise ConfigurationError(
            "transaction() works once in a run, and only in a task that came from outbox.enqueue. "
            "In a test, enqueue the task and call outbox.testing.drain"
        )
    if not isinstance(client, MongoClient):
        raise ConfigurationError(f"transaction takes a MongoClient, not a {type(client).__name__}")
    tasks, run, session = execution.store.tasks, execution.run, client.start_session()

    session.start_transaction(
        ReadConcern("snapshot"), WriteConcern("majority"), ReadPreference.PRIMARY
    )
    execution.session = session
    try:
        if not tasks.is_visible_to(run, session):
            raise ConfigurationError(
                "the client of transaction() does not see its task, so it reaches another cluster "
                "than OUTBOX_MONGO_URL: one transaction cannot span two"
            )
        with ambient.joining(session):
            yield session
    except BaseException as error:
        execution.session = None  # The task may catch the error, and must not commit half its work.
        session.end_session()  # That aborts the transaction.
        if isinstance(error, PyMongoError) and error.has_error_label("TransientTransactionError"):
            raise _TryAgain from error
        raise


def run_once(execution: Execution, task: Any, function: Callable[[], Any]) -> Any:
    """Return the result that a transaction has committed, or else call the function."""
    began, aborts = time.monotonic(), 0
    for tries in itertools.count():
        if (tries or execution.run.attempt > 1) and (
            found := persist(lambda: execution.store.tasks.committed(execution.run))
        ):
            accept = serialization.prepare_accept_content([task.app.conf.result_serializer])
            stored = found.get("response")
            return serialization.loads(stored[2], *stored[:2], accept=accept) if stored else None
        if not tries:
            execution.begin(task)
        try:
            return _call(execution, task, function)
        except _TryAgain as again:
            aborts += getattr(again.__cause__, "code", None) == _NO_SUCH_TRANSACTION
            if aborts == _MAX_ABORTS:
                raise RuntimeError(
                    f"MongoDB aborted the transaction {aborts} times. The task must not catch a "
                    "write's error, such as a duplicate key, nor outlast the transaction's lifetime"
                ) from again.__cause__
            if time.monotonic() - began > _TRY_FOR:
                raise exceptions.Reject(str(again.__cause__), requeue=True) from None
            time.sleep(backoff(tries + 1, *_CONFLICT_WAIT))
    return None


def _call(execution: Execution, task: Any, function: Callable[[], Any]) -> Any:
    try:
        result = function()
        if execution.session:
            _commit(execution, serialization.dumps(result, task.app.conf.result_serializer))
        return result
    finally:
        if session := execution.session:
            execution.session = None
            session.end_session()


def _commit(execution: Execution, stored: Any) -> None:
    if not (session := execution.session).in_transaction:
        raise RuntimeError("the task ended its transaction itself: leave that to the outbox")
    try:
        execution.store.tasks.note_commit(execution.run, stored, session)
        session.commit_transaction()
    except PyMongoError as error:
        labels = ("TransientTransactionError", "UnknownTransactionCommitResult")
        # The next try finds out whether this one, or another run, has committed.
        if isinstance(error, DuplicateKeyError) or any(map(error.has_error_label, labels)):
            raise _TryAgain from error
        raise
