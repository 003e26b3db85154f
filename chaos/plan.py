"""Which faults strike when. The seed decides it all; only the processes' own timing varies."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from chaos.faults import FAULTS, HOLDS


class Step(NamedTuple):
    kind: str
    delay: float  # from the start of its episode
    hold: float


# Faults that overlap.
Episode = tuple[Step, ...]


def plan(seed: int, count: int, kinds: Sequence[str], *, mixed: bool = False) -> list[Episode]:
    """Rounds of every kind: alone, then in twos and threes, and so on in turn, or all `mixed`."""
    rng = random.Random(seed)
    episodes: list[Episode] = []
    together = mixed
    while count > 0:
        waiting = rng.sample(list(kinds), min(count, len(kinds)))
        count -= len(waiting)
        while waiting:
            group = _take(waiting, rng.choice((2, 3)) if together else 1)
            delays = [0, *(round(rng.uniform(0, 2), 2) for _ in group[1:])]
            holds = [rng.choice(HOLDS) for _ in group]
            episodes.append(tuple(map(Step, group, delays, holds)))
        together = mixed or not together
    return episodes


def _take(waiting: list[str], size: int) -> list[str]:
    """Those whose target has the most kinds left go first, so that none is left to strike alone."""
    by_target: dict[str, list[str]] = {}
    for kind in waiting:
        by_target.setdefault(FAULTS[kind].target, []).append(kind)
    if size == 1:
        return [waiting.pop()]
    if len(waiting) - size == 1:
        size += 1
    group = [kinds[0] for kinds in sorted(by_target.values(), key=len, reverse=True)[:size]]
    group.sort(key=waiting.index)
    for kind in group:
        waiting.remove(kind)
    return group
