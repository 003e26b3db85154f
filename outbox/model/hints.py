"""What workers tell the pollers through the broker. A hint may be lost, late or repeated."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from outbox.model.job import Report


class Ended(NamedTuple):
    """A worker has stored the outcome of a claim."""

    delivery_id: str
    token: str
    failed: bool = False
    unsettled: bool = False
    # The next delivery of the ordering key has taken over the claim's place, with this token.
    next_id: str = ""
    next_token: str = ""


class Hints(NamedTuple):
    started: Sequence[str] = ()  # These are ids of deliveries.
    ended: Sequence[Ended] = ()
    returned: bool = False  # Some claims were handed back unsent.
    due: Sequence[str] = ()  # Another poller has stored deliveries in these lanes.

    @classmethod
    def of(cls, reports: Iterable[Report]) -> Self:
        ended, returned = [], False
        for report in reports:
            if report.succeeded is None:
                returned |= report.due_in is not None
                continue
            _, delivery_id, token = report.claim
            successor = report.successor[1:] if report.successor else ()
            failed = not report.succeeded
            ended.append(Ended(delivery_id, token, failed, report.unsettled, *successor))
        return cls(ended=ended, returned=returned)
