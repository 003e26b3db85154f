"""A destination, with the limits and the health that decide when it is sent to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from outbox.errors import InvalidInput

DEFAULT_MAX_CONCURRENCY = 50
MAX_CONCURRENCY = 10_000
MIN_RATE_LIMIT = 0.001
MAX_RATE_LIMIT = 100_000


class Kind(StrEnum):
    WEBHOOK = "webhook"
    HANDLER = "handler"
    CELERY = "celery"
    KOMBU = "kombu"


class State(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    DISABLED = "disabled"


@dataclass(frozen=True, slots=True)
class Endpoint:
    id: str
    tenant: str
    name: str
    kind: Kind
    # What may be shown. Secrets and credentials are in `sealed`, encrypted.
    target: Mapping[str, Any] = field(default_factory=dict)
    sealed: bytes | None = field(default=None, repr=False)
    max_concurrency: int = DEFAULT_MAX_CONCURRENCY
    rate_limit: float | None = None  # deliveries a second
    block_on_failure: bool = False
    state: State = State.ACTIVE
    disabled_reason: str | None = None
    revision: int = 1  # rises with each change of configuration
    created_at: datetime | None = None
    failures: int = 0  # in a row
    failing_since: datetime | None = None
    last_error: str | None = None
    hold_until: datetime | None = None  # from Retry-After
    probe_at: datetime | None = None  # set while the circuit is open

    def is_held(self, now: datetime) -> bool:
        """Whether nothing at all may be sent now."""
        return self.state is not State.ACTIVE or (
            self.hold_until is not None and self.hold_until > now
        )


def check_limits(max_concurrency: object, rate_limit: object) -> None:
    if type(max_concurrency) is not int or not 1 <= max_concurrency <= MAX_CONCURRENCY:
        raise InvalidInput(
            f"the concurrency cap must be a whole number from 1 to {MAX_CONCURRENCY:,}, "
            f"not {max_concurrency!r}"
        )
    if rate_limit is not None and (
        isinstance(rate_limit, bool)
        or not isinstance(rate_limit, int | float)
        or not MIN_RATE_LIMIT <= rate_limit <= MAX_RATE_LIMIT
    ):
        raise InvalidInput(
            f"the rate limit must be from {MIN_RATE_LIMIT} to {MAX_RATE_LIMIT:,} deliveries a "
            f"second, not {rate_limit!r}"
        )
