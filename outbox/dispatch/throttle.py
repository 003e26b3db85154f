"""Endpoints' rate limits, on the monotonic clock. Losing this state is harmless."""

import sys
import time

from outbox.model.endpoint import Endpoint

# An endpoint saves up this many seconds of its rate, and at least one delivery.
_BURST = 0.1
_PRUNE_AT = 10_000


class Throttle:
    def __init__(self) -> None:
        # For each endpoint, when it earns its next delivery, and at which rate that was reckoned.
        self._next: dict[str, tuple[float, float]] = {}

    def available(self, endpoint: Endpoint) -> int:
        if not endpoint.rate_limit:
            return sys.maxsize
        saved = -self.wait(endpoint) * endpoint.rate_limit
        return int(saved + 1) if saved >= 0 else 0

    def wait(self, endpoint: Endpoint) -> float:
        """Seconds until the endpoint earns its next delivery. Negative if it has saved some up."""
        if not endpoint.rate_limit or (entry := self._next.get(endpoint.id)) is None:
            return -_BURST
        at, rate = entry
        # The last delivery is paid for at today's rate, so a changed limit holds at once.
        return max(-_BURST, at + (1 / endpoint.rate_limit - 1 / rate) - time.monotonic())

    def spend(self, endpoint: Endpoint) -> None:
        if not endpoint.rate_limit:
            return
        now = time.monotonic()
        if len(self._next) > _PRUNE_AT:
            self._next = {
                id_: entry for id_, entry in self._next.items() if entry[0] > now - _BURST
            }
        at = now + self.wait(endpoint) + 1 / endpoint.rate_limit
        self._next[endpoint.id] = (at, endpoint.rate_limit)
