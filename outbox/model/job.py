"""A claim, as it passes through a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outbox.model.delivery import Claim, Decision, Run
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Reply

# Each event is keyed by its origin and its `_id`. One that has become malformed gives its error.
Events = dict[tuple[str, bytes], Event | str]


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
    # Recording may be repeated, and must count it toward its endpoint's health at most once.
    counted: bool = False
    # Recording finished its event too, so nothing has to follow.
    settled: bool = False
    slots: int = 1
    # A job with a transform starts only once that is rendered. Then `transform` is the template,
    # and `event` has the output as its body, or `reply` says why there is none.
    is_started: bool = False
    transform: str | None = None
    output_size: int = 0
    # These are on the monotonic clock. `turn_ends` limits how long the worker stays on one line.
    read_at: float = 0.0
    turn_ends: float = 0.0
    # The next delivery of the line. It is planned once, since recording may be repeated.
    successor: "Job | None" = None
    # The deliveries behind this one that were read along with it, and their events once loaded.
    behind: Sequence[Any] = ()
    events: Events | None = None


class Report(NamedTuple):
    """How a delivery task ended. It holds nothing that must stay off a page."""

    claim: Claim
    # This is None if nothing was sent. Such a report frees no room: the claim may be another's.
    succeeded: bool | None
    summary: str
    duration: float = 0.0
    tenant: str = ""  # This is empty if the worker did not start the claim.
    due_in: float | None = None  # The delivery waits again, and is due after this many seconds.
    successor: Claim | None = None  # This claim took over its place at the head of the line.
    unsettled: bool = False  # Its event's status, or its line's next head, has yet to follow.
