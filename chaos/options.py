"""What a run is asked to do, the settings that its nodes have, and the bounds that follow."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from chaos.builds import CHECKOUT, Build

# These times are far below the defaults, so that a fault of a few seconds outlasts them all.
TIMING = {
    "poll_interval": 0.5,
    "lease_time": 3,
    "request_timeout": 4,
    "claim_timeout": 6,
    "recovery_interval": 1,
    "broker_timeout": 2,
    "retry_initial": 0.2,
    "retry_max": 1,
    "max_crashes": 6,
    "worker_slots": 250,
    "batch_size": 300,
}
# The docs promise that polling resumes, and that a claim is sent again, within these times.
TAKEOVER = TIMING["lease_time"] + 2 * TIMING["poll_interval"]
RESEND = TIMING["claim_timeout"] + 2 * TIMING["recovery_interval"]
_LIFE_SECONDS = (2.0, 30.0)


def lifetimes(rng: random.Random) -> Iterator[float]:
    """Yield the seconds until each next kill of a process that is outside the plan of faults.

    The first kills come soon, for the sake of short runs. Later ones are rarer, because each
    restart takes a second or two of the processor time that the nodes need.
    """
    seconds, longest = _LIFE_SECONDS
    while True:
        yield rng.uniform(0.75, 1.25) * seconds
        seconds = min(2 * seconds, longest)


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int = 1
    events: int = 10_000
    faults: int = 0
    kinds: tuple[str, ...] = ()
    mixed: bool = False
    # Without a rate, the events are spread over the time that the faults are expected to take.
    rate: float | None = None
    stale: int = 0
    members: int = 3
    broker: str = "redis"
    tenants: int = 4
    # The nodes have each of these values of OUTBOX_POLLERS in turn.
    pollers: tuple[int, ...] = (1,)
    tasks: bool = False
    extras: bool = True  # These are a source, a batched webhook and a pull consumer.
    build: Build = CHECKOUT
    upgrade_from: Build | None = None
    # The run stops waiting once no event has finished for this many seconds.
    patience: float = 60
    # The workers import these further modules.
    modules: tuple[str, ...] = ()

    @property
    def first_pollers(self) -> int:
        """The build that is upgraded may not know the setting."""
        return 1 if self.upgrade_from else self.pollers[0]
