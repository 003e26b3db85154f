"""What the transactions of handlers and of tasks share: when to try again, and who is to blame.

A try that a conflict or an outage has ended is repeated, and costs no attempt. Some errors may be
either side's doing. MongoDB aborts a transaction after a cut link or a pause of the worker, but
also if the user's code is too slow, and a lost connection may be one to some other cluster. The
caller begins the next try only once our MongoDB has answered, so one outage causes one such error.
The third in a row is therefore the user's.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import signals
from celery.exceptions import TaskPredicate
from pymongo import ReadPreference, WriteConcern
from pymongo.errors import (
    ClientBulkWriteException,
    ConfigurationError,
    ConnectionFailure,
    OperationFailure,
    PyMongoError,
)
from pymongo.read_concern import ReadConcern

from outbox import ambient
from outbox.handlers import Reject, Retry
from outbox.logs import describe
from outbox.model.backoff import backoff

OPTIONS: dict[str, Any] = {
    "read_concern": ReadConcern("snapshot"),
    "write_concern": WriteConcern("majority"),
    "read_preference": ReadPreference.PRIMARY,
}
_UNKNOWN_COMMIT = "UnknownTransactionCommitResult"
_TRANSIENT = "TransientTransactionError"

# NoSuchTransaction, and TransactionExceededLifetimeLimitSeconds for an operation under way.
_ABORTED = {251, 290}
# CursorNotFound, QueryPlanKilled, CursorKilled and Interrupted come when a session is ended.
# MaxTimeMSExpired and ExceededTimeLimit come from a server that stood still.
_INTERRUPTED = {43, 175, 237, 11601, 50, 262}
# A router cannot reach a shard, or a member is not ready: HostUnreachable, HostNotFound,
# NetworkTimeout, FailedToSatisfyReadPreference, ReadConcernMajorityNotAvailableYet,
# NetworkInterfaceExceededTimeLimit, KeyNotFound and SocketException.
_UNREACHABLE = {6, 7, 89, 133, 134, 202, 211, 9001}

_MAX_DOUBTFUL = 3
_MAX_WRAPPERS = 10
_RETRY_SECONDS = (0.005, 0.5)
# After this long the delivery gives up its place in the worker, and waits in MongoDB.
_TRY_FOR_SECONDS = 120.0


class TransactionAborted(Exception):
    """MongoDB keeps aborting the transaction. The attempt records this name and message."""


class MongoUnavailable(Exception):
    """Our MongoDB could not finish the transaction, which costs the delivery no attempt."""


class TaskInTransaction(BaseException):
    """Celery logs and drops an `Exception` that a signal's receiver raises, but not this."""


# Whatever led to one of these, it says what is to happen.
_VERDICTS = (Retry, Reject, TaskPredicate, MongoUnavailable)


class Tries:
    """The tries of one attempt's transaction."""

    def __init__(self) -> None:
        self.doubtful = 0  # So many errors in a row may have been the user's doing.
        self._failed = 0
        self._last_error = ""
        self._give_up_at = time.monotonic() + _TRY_FOR_SECONDS

    def may_repeat(self, error: BaseException, *, in_user_code: bool) -> bool:
        """Take note of the error that ended a try. If this is false, the error is the user's."""
        if (cause := driver_error(error)) is None:
            return False
        self._failed, self._last_error = self._failed + 1, describe(cause)
        codes, is_disconnected = _codes(cause), isinstance(cause, ConnectionFailure)
        if codes & _ABORTED or (in_user_code and (is_disconnected or codes & _INTERRUPTED)):
            self.doubtful += 1
            if self.doubtful >= _MAX_DOUBTFUL and codes & _ABORTED:
                raise TransactionAborted(
                    f"MongoDB aborted it {_MAX_DOUBTFUL} times in a row. Your code must not catch "
                    "a write's error, such as a duplicate key, nor outlast the transaction's "
                    "lifetime (transactionLifetimeLimitSeconds)"
                ) from error
            return self.doubtful < _MAX_DOUBTFUL
        self.doubtful = 0
        is_labelled = any(map(cause.has_error_label, (_TRANSIENT, _UNKNOWN_COMMIT)))
        is_outage = is_disconnected or bool(codes & (_INTERRUPTED | _UNREACHABLE))
        return is_labelled or is_outage or lacks_sessions(cause)

    @contextmanager
    def again_if_unanswered(self) -> Iterator[None]:
        """Swallow the error of a commit that is to be repeated, which tells how the first ended."""
        try:
            yield
        except PyMongoError as error:
            if not error.has_error_label(_UNKNOWN_COMMIT) or time.monotonic() > self._give_up_at:
                raise

    def next_wait(self) -> float:
        """A doubt is settled however long that takes, or code that is too slow would never fail."""
        if not self.doubtful and time.monotonic() > self._give_up_at:
            raise MongoUnavailable(self._last_error)
        return random.random() * backoff(self._failed, *_RETRY_SECONDS)


def driver_error(error: BaseException | None) -> PyMongoError | None:
    """Find the driver's error, which an ODM, Django or a client's `bulk_write` may have wrapped."""
    for _ in range(_MAX_WRAPPERS):
        if not isinstance(error, Exception) or isinstance(error, _VERDICTS):
            break
        if isinstance(error, ClientBulkWriteException) and error.__cause__:
            error = error.__cause__
        if isinstance(error, PyMongoError):
            return error
        error = error.__cause__ or error.__context__
    return None


def lacks_sessions(error: BaseException) -> bool:
    """PyMongo refuses sessions on a connection that it opened while the member was rolling back."""
    cause = driver_error(error)
    return isinstance(cause, ConfigurationError) and "Sessions are not supported" in str(cause)


def _codes(error: PyMongoError) -> set[int | None]:
    if not isinstance(error, OperationFailure):
        return set()
    return {error.code, *(one.get("code") for one in (error.details or {}).get("writeErrors", ()))}


def _refuse_task(sender: str, **_: Any) -> None:
    if ambient.current() is not None:
        raise TaskInTransaction(
            f"the task {sender} would run even if this transaction rolled back, and again for "
            "each retry: call outbox.enqueue(task.s(...)) in place of .delay()"
        )


signals.before_task_publish.connect(_refuse_task)
