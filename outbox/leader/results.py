"""How an election ends."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, TypeVar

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
