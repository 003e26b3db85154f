"""What a recovery pass needs from a store and from a publisher."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from outbox.model.delivery import Claim

# A named tuple of `event_id`, `delivery_id` and `token`.
Message = Claim


@dataclass(frozen=True, slots=True, kw_only=True)
class StaleClaim:
    """An expired claim on an event or a delivery."""

    id: str
    event_id: str
    # The endpoint of a delivery. None for an event, and for a delivery whose endpoint is gone.
    destination: str | None = None
    # Why it must not be tried again, if so.
    hopeless: str | None = None
    # Whatever the store wants to have back.
    record: Any = field(default=None, compare=False, repr=False)


class RecoveryStore(Protocol):
    """A `limit` of 0 means none. Lists are oldest first. Writes skip a claim that is live again.

    Writes take many claims, so that a large crash needs few of them. When one raises, the pass
    repeats it for each claim alone, so it must be safe to repeat.
    """

    def new_token(self) -> str: ...

    def load(self, limit: int) -> Sequence[StaleClaim]:
        """The stale claims that have a payload ready to send: deliveries."""

    def reserve(self, claims: Sequence[StaleClaim], token: str) -> Collection[str]:
        """Let `token` start these claims, without refreshing them. Returns the ids it holds for."""

    def mark(self, claims: Sequence[StaleClaim], token: str) -> Collection[str]:
        """Refresh the claims. Returns their ids, and those that `token` has already started."""

    def clear(self, claims: Sequence[StaleClaim], token: str) -> None:
        """Remove what the old claims stored. Never an event's body."""

    def list_stale(self, limit: int, exclude: Collection[str]) -> Sequence[StaleClaim]:
        """Stale claims of both kinds. Those in `exclude` take no place in the list."""

    def reset(self, claims: Sequence[StaleClaim]) -> int:
        """Return the claims to PENDING, and say how many were."""

    def fail(self, claims: Sequence[StaleClaim]) -> Collection[str]:
        """End hopeless claims as FAILED, each with its reason. Returns the ids that it ended."""


class Publisher(Protocol):
    def publish(self, claims: Sequence[Message]) -> Mapping[str, Exception]:
        """Send each message, and return the errors by delivery id."""
