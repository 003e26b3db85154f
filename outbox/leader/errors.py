"""The two ways in which an election goes wrong."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from outbox.errors import OutboxError


class BackendError(OutboxError):
    """The backend gave no usable answer, so it is unknown who leads. See `__cause__`."""


class LeaseLost(OutboxError):
    """The lease ran out or was taken while the action ran. Another node may be running."""


@contextmanager
def asking_backend(purpose: str) -> Iterator[None]:
    """Turn whatever a backend raises into a `BackendError`."""
    try:
        yield
    except (BackendError, CancelledError):
        raise
    except Exception as error:
        raise BackendError(
            f"could not {purpose}: check that the lease backend is reachable and writable "
            f"({type(error).__name__}: {error})"
        ) from error
