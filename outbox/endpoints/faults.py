"""Faults of the worker's own, which every sender reports alike and which cost no attempt."""

import errno
from contextlib import suppress
from importlib.util import find_spec

from outbox.errors import ConfigurationError
from outbox.model.reply import Outcome, Reply

NO_LIBRARY = "the client library is not installed"
OUT_OF_RESOURCES = Reply(Outcome.UNAVAILABLE, "the worker is out of open files or memory")
_RESOURCE_ERRORS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})


def cannot_open_secrets(error: Exception) -> Reply:
    detail = str(error) if isinstance(error, ConfigurationError) else type(error).__name__
    return Reply(Outcome.UNAVAILABLE, "cannot open the endpoint's secrets", detail)


def is_out_of_resources(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in _RESOURCE_ERRORS


def missing_library(module: str, package: str) -> Reply | None:
    """The reply for a client library that is not installed. None if it is."""
    with suppress(ImportError):  # a dotted name's parent is missing
        if find_spec(module):
            return None
    return Reply(Outcome.UNAVAILABLE, NO_LIBRARY, f"run `pip install '{package}'` on every worker")
