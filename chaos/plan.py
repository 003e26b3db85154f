"""Which faults strike when. The seed decides it all; only the processes' own timing varies."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from chaos.cluster import NODES
from chaos.faults import FAULTS, HOLDS
from chaos.options import Options


class Step(NamedTuple):
    kind: str
    delay: float  # This counts from the start of its episode.
    hold: float


# An episode is a group of faults that overlap.
Episode = tuple[Step, ...]


class Roll(NamedTuple):
    """One node is restarted with this number of pollers."""

    node: int
    pollers: int


class Upgrade:
    """Every node gets the run's final build."""


def plan(seed: int, count: int, kinds: Sequence[str], *, mixed: bool = False) -> list[Episode]:
    """Plan rounds of every kind: first alone, unless `mixed`, and then in groups of 3 to 5."""
    rng = random.Random(seed)
    episodes: list[Episode] = []
    together = mixed
    while count > 0:
        waiting = rng.sample(list(kinds), min(count, len(kinds)))
        count -= len(waiting)
        while waiting:
            group = _take(waiting, rng.choice((3, 4, 5)) if together else 1)
            delays = [0, *(round(rng.uniform(0, 2), 2) for _ in group[1:])]
            holds = [rng.choice(HOLDS) for _ in group]
            episodes.append(tuple(map(Step, group, delays, holds)))
        together = True
    return episodes


def with_rolls(episodes: Sequence[Episode], options: Options) -> list[Episode | Roll | Upgrade]:
    """Spread the changes of pollers evenly after any upgrade, so that faults strike amid them."""
    if options.upgrade_from:
        cut, upgraded = len(episodes) // 3, replace(options, upgrade_from=None)
        return [*episodes[:cut], Upgrade(), *with_rolls(episodes[cut:], upgraded)]
    rolls = [Roll(node, pollers) for pollers in options.pollers[1:] for node in range(NODES)]
    steps: list[Episode | Roll | Upgrade] = list(episodes)
    for place, roll in reversed(list(enumerate(rolls, 1))):
        steps.insert(place * len(episodes) // (len(rolls) + 1), roll)
    return steps


def _take(waiting: list[str], size: int) -> list[str]:
    """Take first the kinds whose target has most left, so that none must strike alone."""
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
