"""What management returns. Only `NewToken` and `PortalLink` hold a secret."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python

from outbox.model.endpoint import EndpointHealth, State
from outbox.model.names import Status
from outbox.model.tasks import TaskState
from outbox.model.topology import ExchangeType

T = TypeVar("T")
Waiting = Literal["held", "behind_key", "retry", "not_before", "ready"]


@dataclass(frozen=True)
class View:
    __pydantic_config__ = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    @classmethod
    def of_row(cls, row: Mapping[str, Any], **given: Any) -> Self:
        """A field that is not given takes the stored value under its camelCase name, or None."""
        stored = {one.name: row.get(to_camel(one.name)) for one in fields(cls)}
        return cls(**stored | given)

    def as_json(self) -> dict[str, Any]:
        """As the HTTP API gives it: plain values under camelCase names."""
        return {to_camel(one.name): _plain(getattr(self, one.name)) for one in fields(self)}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.as_json() if isinstance(value, View) else to_jsonable_python(value)


@dataclass(frozen=True)
class Page(View, Generic[T]):
    """A page may be short, or even empty, and not be the last. The last has no next cursor."""

    items: tuple[T, ...]
    next_cursor: str | None

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)


@dataclass(frozen=True)
class BackfillInfo(View):
    """An endpoint's latest backfill. It has dealt with the events received before `reached`."""

    running: bool
    since: datetime
    until: datetime
    reached: datetime
    examined: int  # This counts events.
    created: int  # This counts deliveries.
    finished_at: datetime | None


@dataclass(frozen=True)
class Preview(View):
    """What an endpoint would get for an event, and whether its filter lets that event through."""

    matches: bool
    is_bound: bool | None  # Its key reaches the endpoint. It is None for a sample without a key.
    not_sent_because: str | None
    content_type: str
    body: str = field(repr=False)


@dataclass(frozen=True)
class EndpointInfo(View):
    """A destination. Credentials in `target` are masked."""

    id: str
    tenant: str
    name: str
    kind: str
    target: dict[str, Any]
    destination: str  # This is the target in one line.
    state: State
    health: EndpointHealth
    held: bool  # It is paused or disabled, asked to wait, or has an open circuit.
    max_concurrency: int
    rate_limit: float | None
    block_on_failure: bool
    portal: bool  # The customer's portal shows it.
    filter: dict[str, Any] | None
    transform: str | None
    timeout: float | str | None
    retry_schedule: list[float | str] | None
    batch: dict[str, Any] | None
    success_statuses: list[int] | None
    oauth2: dict[str, Any] | None
    tls: dict[str, str] | None
    legacy_signature: dict[str, str] | None
    description: str | None
    metadata: dict[str, Any] | None
    backfill: BackfillInfo | None
    problem: str | None  # This says why the workers cannot send to it.
    refusals: int  # It has declined this many events in a row.
    disabled_reason: str | None
    failures: int
    failing_since: datetime | None
    last_error: str | None
    hold_until: datetime | None
    probe_at: datetime | None
    revision: int
    created_at: datetime | None


@dataclass(frozen=True)
class ExchangeInfo(View):
    """Routes events by its bindings."""

    tenant: str
    name: str
    type: ExchangeType
    built_in: bool


@dataclass(frozen=True)
class BindingInfo(View):
    """From the exchange `source` to an endpoint or an exchange, by name."""

    tenant: str
    source: str
    key: str
    endpoint: str | None
    exchange: str | None
    catalogued_only: bool = False  # A portal made it, so it passes only catalogued event types.
    by_tenant: bool = False  # A tenant's token or a portal made it.


@dataclass(frozen=True)
class Published(View):
    """`duplicate` says that an event with this id was stored already, and is unchanged."""

    event_id: str
    duplicate: bool


@dataclass(frozen=True)
class EventInfo(View):
    """`ref` names the stored document, also if its eventId is malformed or a duplicate."""

    ref: str
    event_id: str | None
    tenant: str
    exchange: str
    routing_key: str | None
    ordering_key: str | None
    status: Status
    last_error: str | None
    created_at: datetime | None
    received_at: datetime | None
    not_before: datetime | None
    expires_at: datetime | None
    finished_at: datetime | None
    by_tenant: bool  # A tenant's token published it.
    filtered_by: tuple[str, ...]  # The filters of these endpoints passed it over.
    erased_at: datetime | None


@dataclass(frozen=True)
class EventDetail(EventInfo):
    """With what is sent. A body that is not UTF-8 text is in `payloadBase64`."""

    content_type: str | None
    headers: dict[str, str]
    payload: str | None = field(repr=False)
    payload_base64: str | None = field(repr=False)
    size: int


@dataclass(frozen=True)
class DeliveryInfo(View):
    """One event to one endpoint. `waiting` says why a PENDING one is not being sent."""

    id: str
    tenant: str
    event_id: str
    event_ref: str
    routing_key: str
    ordering_key: str | None
    endpoint_id: str
    endpoint: str | None  # This is the endpoint's name, or None once that is deleted.
    endpoint_tenant: str | None
    status: Status
    waiting: Waiting | None
    blocks_key: bool  # It failed, and later events with its ordering key wait for an operator.
    replayable: bool  # It failed, its endpoint and payload exist, and the caller may replay it.
    attempts: int
    failures: int
    reason: str | None
    last_error: str | None
    created_at: datetime
    due_at: datetime | None
    expires_at: datetime | None
    finished_at: datetime | None


@dataclass(frozen=True)
class AttemptInfo(View):
    """One try at a delivery. If it was `interrupted`, the event may have arrived."""

    number: int
    started_at: datetime | None
    duration_ms: float | None
    worker: str | None
    outcome: str
    status_code: int | None
    error: str | None
    response: str | None
    interrupted: bool


@dataclass(frozen=True)
class TaskInfo(View):
    """An enqueued Celery task. One that is not `tracked` succeeds when the broker has taken it."""

    id: str
    name: str
    tenant: str
    state: TaskState
    attempts: int
    error: str | None
    queue: str | None  # It is known once the task has been routed, as is `tracked`.
    tracked: bool | None
    ordering_key: str | None
    created_at: datetime | None
    due_at: datetime | None
    finished_at: datetime | None


@dataclass(frozen=True)
class TaskDetail(TaskInfo):
    """An id stands for all its `steps`. The other fields are those of the step that matters most.

    That is a failed one, or else one that is open. In `history`, the newest attempt comes first,
    and `response` is the end of its traceback.
    """

    history: tuple[AttemptInfo, ...]
    steps: tuple[TaskInfo, ...]


@dataclass(frozen=True)
class TaskCounts(View):
    """The tasks of one name, over all tenants. Each count stops at about 10,000."""

    name: str
    paused: bool
    stranded: int  # No live worker has the task and also takes from its queue.
    scheduled: int
    waiting: int
    running: int
    failed: int
    cancelled: int


@dataclass(frozen=True)
class Answered(View):
    """A `stale` receipt was used before, or its visibility time had passed. It changed nothing."""

    ended: int
    stale: tuple[str, ...]


@dataclass(frozen=True)
class Replayed(View):
    """`skipped` counts those that matched, but need `force` or the administrator."""

    replayed: int = 0
    skipped: int = 0


@dataclass(frozen=True)
class Discarded(View):
    """`skipped` ones block their ordering key, are being replayed, or also failed elsewhere."""

    discarded: int = 0
    skipped: int = 0


@dataclass(frozen=True)
class ReplayPreview(View):
    """How many a bulk replay would send, and why it would not send the rest. None counts twice."""

    replayable: int = 0
    cancelled: int = 0  # These are sent only with `include_cancelled`.
    endpoint_deleted: int = 0
    forbidden: int = 0  # These need the administrator.
    erased: int = 0
    unbound: int = 0  # No binding matches these events, which `only_bound` leaves out.
    is_exact: bool = True  # Counting stops at a cap.


@dataclass(frozen=True)
class TokenInfo(View):
    """A tenant's token, without its text."""

    id: str
    tenant: str
    name: str
    created_at: datetime
    scopes: tuple[str, ...]
    expires_at: datetime | None
    portal: bool


@dataclass(frozen=True)
class NewToken(TokenInfo):
    """The only time that the token's text is shown."""

    token: str = field(repr=False)


@dataclass(frozen=True)
class PortalLink(View):
    """Whoever opens `url` is signed in to the portal. Revoking the token `id` ends that."""

    id: str
    url: str = field(repr=False)
    token: str = field(repr=False)
    expires_at: datetime


@dataclass(frozen=True)
class Refusal(View):
    """A source has refused `count` requests for this reason, the last of them `at` that time."""

    reason: str
    count: int
    at: datetime


@dataclass(frozen=True, kw_only=True)
class SourceInfo(View):
    """Where a provider's webhooks come in. Without OUTBOX_PUBLIC_URL, `url` may be only a path."""

    tenant: str
    name: str
    provider: str
    url: str
    description: str
    header: str | None = None
    encoding: str | None = None
    prefix: str | None = None
    id_from: str | None = None
    type_from: str | None = None
    endpoint_id: str | None = None
    overlap_until: datetime | None
    created_at: datetime
    refusals: tuple[Refusal, ...]


@dataclass(frozen=True)
class Challenge(View):
    """The answer with which a source proves its URL to Slack."""

    challenge: str


@dataclass(frozen=True)
class EventTypeInfo(View):
    """An event that customers may subscribe to."""

    routing_key: str
    description: str
    example: Any
    schema: dict[str, Any] | None


@dataclass(frozen=True)
class AuditEntry(View):
    """`actor` did `action` to `subject`, which is a name or an id."""

    id: str
    at: datetime
    tenant: str
    actor: str
    actor_name: str | None  # This is the name of the actor's token.
    interface: str
    action: str
    subject: str
    details: dict[str, Any]
    confirmed: bool  # An unconfirmed change is under way, or was cut short and may be missing.


@dataclass(frozen=True)
class TenantInfo(View):
    """A tenant that has an endpoint."""

    name: str


@dataclass(frozen=True)
class TenantLimits(View):
    """The limits on a tenant's tokens. Rates are per second, and `maxTimeout` is in seconds."""

    tenant: str
    max_concurrency: int
    publish_rate: float | None
    max_endpoints: int
    max_timeout: float
    test_rate: float


@dataclass(frozen=True)
class Erased(View):
    """How much an erasure has removed."""

    events: int = 0
    deliveries: int = 0
    endpoints: int = 0
