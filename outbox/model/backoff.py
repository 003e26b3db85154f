"""How long to wait before the next try."""

import random

_JITTER = 0.2


def backoff(tries: int, initial: float, longest: float) -> float:
    """The wait after `tries` failures: doubles up to `longest`, less up to a fifth at random."""
    wait = min(longest, initial * 2.0 ** min(max(tries - 1, 0), 64))
    return wait * (1 - _JITTER * random.random())
