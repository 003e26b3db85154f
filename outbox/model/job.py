"""A started claim, as it passes through a worker."""

from dataclasses import dataclass
from typing import NamedTuple

from outbox.model.delivery import Claim, Decision, Run
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Reply


@dataclass(slots=True)
class Job:
    claim: Claim
    run: Run
    # On the monotonic clock: until then nobody else can have taken the claim.
    safe_until: float
    endpoint: Endpoint | None = None
    event: Event | None = None
    # Stays None if nothing was sent. Then there is no attempt to record.
    reply: Reply | None = None
    duration: float = 0.0
    decision: Decision | None = None
    lost: bool = False
    # Toward its endpoint's failures. Recording may be repeated, and must count it once at most.
    counted: bool = False


class Report(NamedTuple):
    """How a delivery task ended. It holds nothing that must stay off a page."""

    claim: Claim
    succeeded: bool | None  # None if nothing was sent
    summary: str
    duration: float = 0.0
