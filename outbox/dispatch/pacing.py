"""When a poller's threads next wake. These functions do no I/O, and read no clock.

Workers do not tell the poller when they finish. So while it waits for them it looks again: soon
after it last found work, and then less and less often.
"""

from collections.abc import Iterable

QUICKEST = 0.004
SLOWEST = 0.1
# With open claims and nothing waiting for their room, only a retry can bring new work.
_WATCHFUL = 0.25


def next_look(last: float, *, found_work: bool) -> float:
    return QUICKEST if found_work else min(2 * last, SLOWEST)


def claim_wait(
    now: float,
    next_tick: float,
    resting_until: Iterable[float],
    look: float,
    *,
    waits_for_workers: bool,
    is_active: bool,
) -> float:
    """Seconds until the next claiming pass, unless routing or settling brings work sooner."""
    wait = min([next_tick, *resting_until]) - now
    if waits_for_workers:
        return min(wait, look)
    return min(wait, _WATCHFUL) if is_active else wait


def settle_wait(tick: float, look: float, *, lines_moving: bool, is_active: bool) -> float:
    """Seconds until the next settling pass. The next delivery of an ordering key waits for it."""
    if lines_moving:
        return min(tick, look)
    return min(tick, _WATCHFUL) if is_active else tick
