"""Policies, which rank the candidates of a strategic election.

Every node ranks the candidates for itself. So a policy must give the same ranking for the same
figures: if each drew its own random numbers, each could choose another node, and none would run.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from outbox.errors import InvalidInput
from outbox.leader.backend import Candidate

Policy = Callable[[Sequence[Candidate]], Sequence[Candidate]]
"""A policy takes the live candidates, oldest first, and returns those to lead, best first."""


@dataclass(frozen=True)
class FirstRegistered:
    """Prefer the candidate that registered first."""

    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        return candidates


@dataclass(frozen=True, kw_only=True)
class RandomChoice:
    """Draw lots that all nodes agree on. Each finished action brings a new draw."""

    seed: int = 0

    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        draw = sum(each.successes + each.failures for each in candidates)

        def lot(each: Candidate) -> bytes:
            ticket = f"{self.seed} {draw} {each.registered_at.timestamp()} {each.node}"
            return hashlib.sha256(ticket.encode()).digest()

        return sorted(candidates, key=lot)


@dataclass(frozen=True, kw_only=True)
class Scored:
    """Prefer the highest weighted sum of success rate and idleness, each from 0 to 1.

    `nodes` multiplies the score of the nodes that it names. The older candidate wins a tie.
    """

    success: float = 1.0
    idle: float = 1.0
    nodes: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for weight in (self.success, self.idle, *self.nodes.values()):
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise InvalidInput(f"a weight is {weight!r}: give a finite number, 0 or more")

    def __call__(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        # Idleness is relative, so that nodes which look at different moments still agree.
        least = min((each.idle_seconds for each in candidates), default=0.0)
        spread = max((round(each.idle_seconds - least, 6) for each in candidates), default=0.0)

        def score(each: Candidate) -> float:
            # An untried node starts at one half, and no single failure rules a node out.
            success_rate = (each.successes + 1) / (each.successes + each.failures + 2)
            idleness = round(each.idle_seconds - least, 6) / spread if spread else 0.0
            weighted = self.success * success_rate + self.idle * idleness
            return weighted * self.nodes.get(each.node, 1.0)

        return sorted(candidates, key=score, reverse=True)
