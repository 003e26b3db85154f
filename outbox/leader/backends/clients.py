"""What the backends on optional client libraries share."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import Generic

from outbox.errors import ConfigurationError
from outbox.leader.outcomes import BackendError, T

HTTP_DATE_RESOLUTION_MS = 1000


@contextmanager
def importing_extra(extra: str, backend: str) -> Iterator[None]:
    """Turn a failed import into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"{backend} needs the extra '{extra}' ({error}): install celery-mongo-outbox[{extra}]"
        ) from error


class PerProcess(Generic[T]):
    """Gives each process its own client, so that a forked worker shares no socket."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        # The parent's client stays referenced, since its finalizer could end the parent's session.
        self._clients = {os.getpid(): create()}

    def get(self) -> T:
        if (pid := os.getpid()) not in self._clients:
            self._clients.setdefault(pid, self._create())
        return self._clients[pid]


def server_time(headers: Mapping[str, str]) -> int:
    """Read a response's Date header, as milliseconds since 1970."""
    if not (date := headers.get("Date")):
        raise BackendError("the server's answer has no Date header: let your proxy pass it on")
    return int(parsedate_to_datetime(date).timestamp()) * 1000
