"""The database server's time, so that a node with a wrong clock does no harm."""

import time
from datetime import UTC, datetime, timedelta

from outbox.store.collections import Collections

_RESYNC_AFTER_SECONDS = 5.0
# A slower answer says little about the time, so the next call asks again.
_TRUSTED_ROUND_TRIP_SECONDS = 0.25


class ServerClock:
    """Asks the server now and then, and counts on with the monotonic clock in between.

    It errs on the early side, by one network trip at most: a claim never seems expired too soon.
    """

    def __init__(self, collections: Collections) -> None:
        self._db = collections.db
        self._reading: tuple[datetime, float] | None = None
        self._good_until = float("-inf")

    def now(self) -> datetime:
        if time.monotonic() >= self._good_until:
            self._read()
        return self.estimate()

    def ask(self) -> datetime:
        """Like `now`, but it always asks the server, so it is never before the call began."""
        return self._read()[0]

    def estimate(self) -> datetime:
        """Like `now`, but it never waits for the server once that has answered."""
        server_time, read_at = self._reading or self._read()
        return server_time + timedelta(seconds=time.monotonic() - read_at)

    def _read(self) -> tuple[datetime, float]:
        asked = time.monotonic()
        server_time = self._db.command("hello")["localTime"].replace(tzinfo=UTC)
        answered = time.monotonic()
        self._reading = reading = (server_time, answered)
        if answered - asked < _TRUSTED_ROUND_TRIP_SECONDS:
            self._good_until = answered + _RESYNC_AFTER_SECONDS
        return reading
