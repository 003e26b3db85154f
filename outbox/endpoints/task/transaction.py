"""`transaction`: writes that commit once, together with the task's result.

The commit comes when the task's function returns, and stores its result. If the worker dies
afterwards, the next run skips the function and goes on with that result. So the chain's next step
and the result backend get the right value, and nothing is written twice.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery import exceptions
from kombu import serialization
from pymongo import MongoClient
from pymongo.client_session import ClientSession
from pymongo.errors import DuplicateKeyError, PyMongoError

from outbox import ambient
from outbox.endpoints.task.execution import Execution, running
from outbox.endpoints.task.outages import until_answered
from outbox.endpoints.transactions import OPTIONS, MongoUnavailable
from outbox.errors import ConfigurationError

_IGNORED = "ignored"  # This is stored in place of the result of a task that raised `Ignore`.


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
    execution.session = session = client.start_session()
    session.start_transaction(**OPTIONS)
    is_in_block = False
    try:
        if not execution.store.tasks.is_visible_to(execution.run, session):
            raise ConfigurationError(
                "the client of transaction() does not see its task, so it reaches another cluster "
                "than OUTBOX_MONGO_URL: one transaction cannot span two"
            )
        is_in_block = True
        with ambient.joining(session):
            yield session
    except BaseException as error:
        _end_session(execution)  # The task may catch the error, and must not commit half its work.
        if execution.tries.may_repeat(error, in_user_code=is_in_block):
            raise _TryAgain from error
        raise


def run_once(execution: Execution, task: Any, function: Callable[[], Any]) -> Any:
    """Return the result that a transaction has committed, or else call the function."""
    if execution.run.attempt > 1 and (commit := _earlier_commit(execution)):
        return _result_of(commit, task)
    execution.begin(task)
    while True:
        try:
            return _call(execution, task, function)
        except _TryAgain:
            if commit := _earlier_commit(execution):  # This also waits until MongoDB answers.
                return _result_of(commit, task)
        try:
            time.sleep(execution.tries.next_wait())
        except MongoUnavailable as error:
            raise exceptions.Reject(str(error), requeue=True) from None


def _earlier_commit(execution: Execution) -> dict[str, Any] | None:
    return until_answered(lambda: execution.store.tasks.committed(execution.run))


def _result_of(commit: dict[str, Any], task: Any) -> Any:
    if (stored := commit.get("response")) == _IGNORED:
        raise exceptions.Ignore
    accept = serialization.prepare_accept_content([task.app.conf.result_serializer])
    return serialization.loads(stored[2], *stored[:2], accept=accept) if stored else None


def _call(execution: Execution, task: Any, function: Callable[[], Any]) -> Any:
    try:
        result = function()
    except exceptions.Ignore:  # It counts as a success, unless the task has asked for a retry.
        if execution.session and execution.retry_at is None:
            _commit(execution, _IGNORED)
        raise
    else:
        if execution.session:
            _commit(execution, serialization.dumps(result, task.app.conf.result_serializer))
        return result
    finally:
        _end_session(execution)


def _commit(execution: Execution, stored: Any) -> None:
    if not (session := execution.session).in_transaction:
        raise RuntimeError("the task ended its transaction itself: leave that to the outbox")
    try:
        execution.store.tasks.note_commit(execution.run, stored, session)
        while True:
            with execution.tries.again_if_unanswered():
                session.commit_transaction()
                return
    except PyMongoError as error:
        # `run_once` finds out whether this try, or another run, has committed.
        is_taken = isinstance(error, DuplicateKeyError)
        if is_taken or execution.tries.may_repeat(error, in_user_code=False):
            raise _TryAgain from error
        raise


def _end_session(execution: Execution) -> None:
    """This aborts a transaction that has not committed."""
    if session := execution.session:
        execution.session = None
        session.end_session()
