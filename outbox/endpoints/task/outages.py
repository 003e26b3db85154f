"""Waiting for MongoDB and for the result backend. Celery would fail a task for their outage."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import redis.exceptions
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError, WriteConcernError

from outbox.logs import Outage
from outbox.publishing import capture

log = logging.getLogger("outbox.worker")
T = TypeVar("T")

_BACKEND_AWAY = (
    *(ConnectionFailure, WriteConcernError, ConnectionError),
    *(redis.exceptions.ConnectionError, redis.exceptions.TimeoutError),
    *(redis.exceptions.ReadOnlyError, redis.exceptions.OutOfMemoryError),
)


def until_answered(call: Callable[[], T], backend: Any = None) -> T:
    """Repeat a call to the outbox's MongoDB, or else to the result backend, until it answers."""
    outage = Outage(log, f"reach {'the result backend' if backend else 'MongoDB'} for a task")
    while True:
        try:
            return call()
        except Exception as error:
            if not (_is_away(backend, error) if backend else isinstance(error, PyMongoError)):
                raise
            time.sleep(outage.failed(error))


def wait_out_outages(backend: Any) -> None:
    """This holds only for Celery's own work on a tracked task, not within the task's function."""

    def patient(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = partial(method, *args, **kwargs)
        return until_answered(call, backend) if capture.current.get() else call()

    if backend.persistent and "store_result" not in vars(backend):
        for name in ("store_result", "on_chord_part_return", "get_task_meta", "set_chord_size"):
            setattr(backend, name, partial(patient, getattr(backend, name)))


def _is_away(backend: Any, error: BaseException | None) -> bool:
    while error:
        if isinstance(error, _BACKEND_AWAY) or backend.exception_safe_to_retry(error):
            return True
        if isinstance(error, OperationFailure) and error.has_error_label("RetryableWriteError"):
            return True
        error = error.__cause__
    return False
