"""ObjectIds that rise strictly within a process, since `_id` breaks a tie on `seq`.

PyMongo's own do not: their counter wraps, and they follow a clock that steps back.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable

from bson import ObjectId


class RisingIds:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        self._lock = threading.Lock()
        self._process = secrets.randbits(40) << 24
        self._last = 0

    def take(self) -> ObjectId:
        # An id ends with the fraction of the second: a counter would reveal others' traffic.
        seconds, fraction = divmod(int(self._clock() * 2**24), 2**24)
        earliest = seconds << 64 | self._process | fraction
        with self._lock:
            self._last = number = max(self._last + 1, earliest)
        return ObjectId(number.to_bytes(12))


_ids = RisingIds()
next_id = _ids.take
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.restart)
