"""What a dispatch pass reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from outbox.errors import OutboxError
from outbox.logs import describe
from outbox.model.delivery import Claim


class Publisher(Protocol):
    def publish(self, claims: Sequence[Claim]) -> Mapping[str, Exception]:
        """Send one task for each claim, and return the errors by delivery id."""


class ClosablePublisher(Publisher, Protocol):
    def close(self) -> None:
        """Drop the connection. The next publish opens another."""


class TickPublisher(ClosablePublisher, Protocol):
    def tick(self) -> None:
        """Ask a worker to try for the poll lease."""


class ClaimOutcome(NamedTuple):
    claim: Claim
    error: Exception | None  # With an error, the delivery was rescheduled.


@dataclass(frozen=True, slots=True)
class DispatchResult:
    events: int = 0  # This many events were claimed.
    outcomes: tuple[ClaimOutcome, ...] = ()  # There is one for each claimed delivery.
    ordered: bool = False  # Some claimed delivery is the head of a line.
    waiting: bool = False  # Routing left deliveries for a claiming pass.
    more: bool = False  # A bound cut the pass short.

    @property
    def claimed(self) -> int:
        return len(self.outcomes)

    @property
    def published(self) -> tuple[str, ...]:
        return tuple(claim.event_id for claim, error in self.outcomes if error is None)

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(claim.event_id for claim, error in self.outcomes if error is not None)


class OutcomeNotStored(OutboxError):
    """A publish failed, and so did the write that should have rescheduled it."""

    def __init__(self, event_ids: Sequence[str], publish: Exception, store: Exception) -> None:
        others = f" and {len(event_ids) - 1} more" if len(event_ids) > 1 else ""
        super().__init__(
            f"event {event_ids[0]!r}{others} could be neither published ({describe(publish)}) nor "
            f"rescheduled ({describe(store)}); recovery will send it once its claim expires"
        )
        self.event_ids = tuple(event_ids)
        self.publish_error = publish
        self.store_error = store
