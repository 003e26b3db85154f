"""Notices when the event loop has stood still, as in a paused process or machine.

A request that times out meanwhile says nothing about its endpoint: the answer may lie unread.
"""

import asyncio
import time

_CHECK_EVERY_SECONDS = 0.25
_STALL_SECONDS = 1.0


class StallDetector:
    """Make and use it on one event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._count = 0
        self._seen = time.monotonic()
        self._check()

    def count(self) -> int:
        """How many stalls there have been."""
        now = time.monotonic()
        self._count += now - self._seen > _CHECK_EVERY_SECONDS + _STALL_SECONDS
        self._seen = now
        return self._count

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        self.count()
        self._timer: asyncio.TimerHandle = self._loop.call_later(_CHECK_EVERY_SECONDS, self._check)
