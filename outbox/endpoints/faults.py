"""Faults of the worker's own, which every sender reports alike and which cost no attempt."""

import errno

from outbox.errors import ConfigurationError
from outbox.model.reply import Outcome, Reply

_OUR_SHORTAGE = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})


def unopened(error: Exception) -> Reply:
    detail = str(error) if isinstance(error, ConfigurationError) else type(error).__name__
    return Reply(Outcome.UNAVAILABLE, "cannot open the endpoint's secrets", detail)


def is_our_shortage(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in _OUR_SHORTAGE
