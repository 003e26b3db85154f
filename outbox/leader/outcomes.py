"""How an election ends: its three results and its two errors."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, TypeVar

from outbox.errors import OutboxError

T = TypeVar("T")


@dataclass(frozen=True)
class Elected(Generic[T]):
    """The action ran and returned. `lost` says that the lease ended before the action did."""

    value: T
    _: KW_ONLY
    slot: int = field(default=0, compare=False)
    fencing_number: int = field(default=0, compare=False)
    lost: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Skipped:
    """Another node holds the lease, or the policy chose another. The action did not run."""


@dataclass(frozen=True)
class Failed:
    """The backend or the action raised. `started` says whether the action had begun."""

    error: Exception
    _: KW_ONLY
    started: bool = field(default=False, compare=False)


class BackendError(OutboxError):
    """The backend gave no usable answer, so it is unknown who leads. See `__cause__`."""


class LeaseLost(OutboxError):
    """The lease ran out or was taken while the action ran. Another node may be running."""


@contextmanager
def backend_call(purpose: str) -> Iterator[None]:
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
