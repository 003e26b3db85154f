"""A destination, with the limits and the health that decide when it is sent to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Self

from outbox.errors import InvalidInput
from outbox.model.durations import to_seconds
from outbox.model.names import EVERY_TENANT
from outbox.model.numbers import whole_number

DEFAULT_MAX_CONCURRENCY = 50
MAX_CONCURRENCY = 10_000
MIN_RATE_LIMIT = 0.001
MAX_RATE_LIMIT = 100_000
REFUSING_AFTER = 5  # answers in a row that declined the event
# The options that are the owner's own notes, and change nothing about delivery.
NOTES = frozenset({"description", "metadata"})


class Kind(StrEnum):
    """The kinds that other code tells apart. The registry of all is in endpoints/kinds.py."""

    WEBHOOK = "webhook"
    PULL = "pull"
    HANDLER = "handler"
    TASK = "task"
    CELERY = "celery"
    KOMBU = "kombu"


# A tenant's token may add and control these. The others belong to the deployment.
CUSTOMER_KINDS = (Kind.WEBHOOK, Kind.PULL)


class State(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    DISABLED = "disabled"


class EndpointHealth(StrEnum):
    HEALTHY = "healthy"
    FAILING = "failing"  # its last attempts failed
    BACKING_OFF = "backing_off"  # it answered with Retry-After
    DOWN = "down"  # its circuit is open
    REFUSING = "refusing"  # it answers, but has declined its last events
    UNSUPPORTED = "unsupported"  # the workers cannot send to it: see `Endpoint.problem`
    PAUSED = "paused"
    DISABLED = "disabled"


_KINDS: dict[str, Kind] = {kind.value: kind for kind in Kind}


def kind_of(name: str) -> str:
    return _KINDS.get(name, name)


@dataclass(frozen=True, slots=True)
class Endpoint:
    id: str
    tenant: str
    name: str
    kind: str  # a `Kind`, if it is one of those
    # What may be shown. Secrets and credentials are in `sealed`, encrypted.
    target: Mapping[str, Any] = field(default_factory=dict)
    sealed: bytes | None = field(default=None, repr=False)
    max_concurrency: int = DEFAULT_MAX_CONCURRENCY
    rate_limit: float | None = None  # deliveries a second
    block_on_failure: bool = False
    portal: bool = False  # the customer's portal shows it
    portal_name: str = ""  # what the portal calls it
    portal_options: frozenset[str] = frozenset()  # the options that were last set in the portal
    state: State = State.ACTIVE
    disabled_reason: str | None = None
    revision: int = 1  # rises with each change of configuration
    created_at: datetime | None = None
    failures: int = 0  # in a row
    failing_since: datetime | None = None
    last_error: str | None = None
    hold_until: datetime | None = None  # from Retry-After
    probe_at: datetime | None = None  # set while the circuit is open
    refusals: int = 0  # in a row
    # The other options that are set, as they are stored. Secrets are masked here.
    options: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why workers cannot send to it
    backfill: Mapping[str, Any] | None = None
    declarations: Sequence[Any] = ()  # of a handler: see endpoints/handler/releases.py

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        get = document.get
        return cls(
            id=document["_id"],
            tenant=document["tenant"],
            name=document["name"],
            kind=kind_of(document["kind"]),
            target=get("target", {}),
            sealed=get("sealed"),
            max_concurrency=get("maxConcurrency", DEFAULT_MAX_CONCURRENCY),
            rate_limit=get("rateLimit"),
            block_on_failure=get("blockOnFailure", False),
            portal=get("portal", False),
            portal_name=get("portalName", document["name"]),
            portal_options=frozenset(get("portalOptions", ())),
            state=State(document["state"]),
            disabled_reason=get("disabledReason"),
            revision=get("revision", 1),
            created_at=get("createdAt"),
            failures=get("failures", 0),
            failing_since=get("failingSince"),
            last_error=get("lastError"),
            hold_until=get("holdUntil"),
            probe_at=get("probeAt"),
            refusals=get("refusals", 0),
            options=get("options", {}),
            problem=get("problem"),
            backfill=get("backfill"),
            declarations=get("declarations", ()),
        )

    @property
    def filter(self) -> str | None:
        """The filter as JSON."""
        return self.options.get("filter")

    @property
    def transform(self) -> str | None:
        return self.options.get("transform")

    @property
    def timeout(self) -> float | None:
        return to_seconds(self.options["timeout"]) if "timeout" in self.options else None

    @property
    def retry_schedule(self) -> list[float] | None:
        """The seconds to wait after each failure but the last."""
        waits = self.options.get("retrySchedule")
        return None if waits is None else list(map(to_seconds, waits))

    @property
    def success_statuses(self) -> Sequence[int]:
        return self.options.get("successStatuses") or ()

    @property
    def batch_size(self) -> int:
        """The most deliveries in one request. The cap and the rate count requests."""
        return int(self.options["batch"]["size"]) if "batch" in self.options else 1

    @property
    def notes(self) -> dict[str, Any]:
        """The description and the metadata, where they are set."""
        notes = {name: self.options[name] for name in sorted(NOTES) if name in self.options}
        return notes | ({"metadata": json.loads(notes["metadata"])} if "metadata" in notes else {})

    @property
    def is_hidden(self) -> bool:
        """Whether only the administrator may learn of its deliveries."""
        return self.tenant == EVERY_TENANT and self.kind != Kind.HANDLER

    @property
    def is_active(self) -> bool:
        return self.state is State.ACTIVE

    def is_held(self, now: datetime) -> bool:
        """Whether nothing at all may be sent now."""
        return self.state is not State.ACTIVE or (
            self.hold_until is not None and self.hold_until > now
        )

    def health(self, now: datetime) -> EndpointHealth:
        if self.state is not State.ACTIVE:
            return EndpointHealth(self.state)
        if self.problem:
            return EndpointHealth.UNSUPPORTED
        if self.probe_at:
            return EndpointHealth.DOWN
        if self.is_held(now):
            return EndpointHealth.BACKING_OFF
        if self.failures:
            return EndpointHealth.FAILING
        is_refusing = self.refusals >= REFUSING_AFTER
        return EndpointHealth.REFUSING if is_refusing else EndpointHealth.HEALTHY


def stored_limits(source: Any) -> dict[str, Any]:
    """The limits of an `Endpoint` or a `Handler`, under their stored names."""
    return {
        "maxConcurrency": source.max_concurrency,
        "rateLimit": source.rate_limit,
        "blockOnFailure": source.block_on_failure,
    }


def check_limits(max_concurrency: object, rate_limit: object) -> None:
    check_concurrency(max_concurrency)
    if rate_limit is not None:
        check_rate(rate_limit)


def check_concurrency(cap: object) -> int:
    return whole_number("the concurrency cap", cap, 1, MAX_CONCURRENCY)


def check_rate(rate: object) -> float:
    if (
        isinstance(rate, bool)
        or not isinstance(rate, int | float)
        or not MIN_RATE_LIMIT <= rate <= MAX_RATE_LIMIT
    ):
        raise InvalidInput(
            f"the rate limit must be from {MIN_RATE_LIMIT} to {MAX_RATE_LIMIT:,} deliveries a "
            f"second, not {rate!r}"
        )
    return rate
