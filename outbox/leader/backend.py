"""What an election needs from a store. `outbox.leader.contract` checks an implementation.

Methods block, are safe to call from any thread, are bounded in time, and raise on failure.
Durations are seconds. Times are timezone-aware and come from the store's own clock.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, runtime_checkable

MAX_CANDIDATES = 1000


@dataclass(frozen=True, kw_only=True)
class Holder:
    """One acquisition of one slot. A `released` holder lasts only for its minimum hold."""

    name: str
    slot: int
    node: str
    owner: str
    fencing_number: int
    acquired_at: datetime
    renewed_at: datetime
    expires_at: datetime
    released: bool = False


@dataclass(frozen=True, kw_only=True)
class Grant:
    """A slot's new holder, and the one it replaced."""

    holder: Holder
    previous: Holder | None = None


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A node that is registered for a strategic election."""

    node: str
    registered_at: datetime
    expires_at: datetime
    successes: int = 0
    failures: int = 0
    idle_seconds: float = 0.0
    """The time since the node's last action ended, or since it registered."""


@runtime_checkable
class LeaseBackend(Protocol):
    """A store of leases, which is all that single and group elections need."""

    def acquire(
        self, name: str, *, slots: int, owner: str, node: str, lease_time: float
    ) -> Grant | None:
        """Take the lowest free slot below `slots`, with the name's next fencing number.

        Return None if none is free. A request may arrive twice: for an owner that holds a slot
        already, renew that lease and return it.
        """

    def renew(self, holder: Holder, *, lease_time: float) -> bool:
        """Make the lease last at least `lease_time` from now.

        Return False if it expired or was released, or if the owner or fencing number differs.
        """

    def release(self, holder: Holder, *, min_hold: float) -> bool:
        """Free the slot now, or `min_hold` after it was acquired if that is later.

        Return False, and change nothing, if the owner or fencing number differs.
        """

    def snapshot(self, prefix: str = "") -> list[Holder]:
        """List the unexpired leases whose names start with `prefix`, by name and slot."""


@runtime_checkable
class CandidateRegistry(Protocol):
    """A store of candidates, which a strategic election needs as well."""

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        """Add the node or prolong its entry, then return `candidates(name)`.

        An expired entry starts afresh. `succeeded` counts a finished action and ends its idleness.
        """

    def withdraw(self, name: str, *, node: str) -> None:
        """Forget the node and its figures."""

    def candidates(self, name: str) -> list[Candidate]:
        """List the unexpired candidates in the order in which they registered."""
