"""What the scheduler asks for, and what it gets back.

docs/explanation/architecture.md shows the whole.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from outbox.model.endpoint import Endpoint
from outbox.model.hints import Hints
from outbox.store.deliveries.rows import DeliveryRow, Routable
from outbox.store.events.candidates import Candidate, Found, Search
from outbox.store.monitoring.workers import Capacity
from outbox.store.shards import EventRef

# A lane is a tenant and a name: a routing key, or the `lane` field of some deliveries.
Lane = tuple[str, str]
Endpoints = Mapping[str, Endpoint | None]  # One that is deleted is None.


@dataclass(slots=True)
class RoutedEvent:
    """An event that stays CLAIMED until all of its deliveries are stored."""

    identity: str
    ref: EventRef
    token: str
    filtered_by: tuple[str, ...]
    unstored: int


class Waiting(NamedTuple):
    """A delivery that can be claimed. One that is not stored yet has `row` and `event`."""

    delivery_id: str
    event_id: str
    size: int
    due: float
    is_ordered: bool = False
    row: DeliveryRow | None = None
    event: RoutedEvent | None = None


class Survey(NamedTuple):
    """Read what hints may have missed, and these endpoints too."""

    endpoint_ids: Collection[str]
    held: Mapping[str, int] = {}  # The other pollers are told of these slots, by pool.


class Surveyed(NamedTuple):
    capacity: Capacity
    claims: Sequence[DeliveryRow]
    due: Mapping[str, float]  # Each lane's first delivery is due at this time.
    endpoints: Endpoints
    more: bool = False
    foreign: Mapping[str, int] = {}  # The other pollers hold these slots, by pool.


class Find(NamedTuple):
    """Look for pending events. The result has one `Found` for each search."""

    searches: Sequence[Search]


class Route(NamedTuple):
    """Claim these events, and work out their deliveries."""

    events: Sequence[Candidate]
    known: Endpoints


class FindBusy(Find):
    """Busy tenants have kinds of their own, so that quiet ones never wait for their long rounds."""


class RouteBusy(Route):
    """Route the events of busy tenants."""


class Routed(NamedTuple):
    unstored: Sequence[Waiting]
    endpoints: Endpoints
    due: Collection[str] = ()  # Deliveries were stored in these lanes.
    weights: Mapping[Lane, float] = {}  # One event of each lane cost this much.
    left: Sequence[Candidate] = ()  # These were given back, since their tenant's turn ended.
    slow: Sequence[Routable] = ()  # These need a `Filter` first.
    more: bool = False  # A new search would find events that this round passed over.


class Filter(NamedTuple):
    """Apply filters that are too slow for a round of routing, and keep their verdict."""

    event: Routable


class Fetch(NamedTuple):
    """Read so many stored deliveries of each lane. A negative count reads the newest."""

    counts: Mapping[str, int]


class Fetched(NamedTuple):
    deliveries: Mapping[str, Sequence[Waiting]]
    endpoints: Endpoints


class Send(NamedTuple):
    """Claim these deliveries, and publish a task for each."""

    deliveries: Sequence[Waiting]


class Sent(NamedTuple):
    token: str
    is_whole: bool = True  # Each delivery was claimed and published.
    broker_failed: bool = False


class Keep(NamedTuple):
    """Store these deliveries unclaimed."""

    deliveries: Sequence[Waiting]


class Settle(NamedTuple):
    """Mark events ROUTED. Then, with `everything`, follow up on any changed deliveries."""

    events: Sequence[RoutedEvent]
    everything: bool


class Advance(NamedTuple):
    """Follow up on these heads, for which the next delivery of an ordering key waits."""

    delivery_ids: Sequence[str]


class Settled(NamedTuple):
    due: Collection[str] = ()
    more: bool = False
    held: Sequence[RoutedEvent] = ()  # A user's transaction kept these from being marked.


Command = Survey | Find | Route | Filter | Fetch | Send | Keep | Settle | Advance
Result = Surveyed | list[Found] | Routed | Fetched | Sent | Settled | bool


class Done(NamedTuple):
    command: Command
    result: Any  # This is a `Result`, or None if the command failed.


class Signal(Enum):
    POLL = "Events may have been inserted unseen."
    CLOSE = "Store what is in memory, and begin nothing new."


Fact = Done | Hints | Candidate | Signal
