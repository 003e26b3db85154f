"""Leases within one process."""

import copy
import threading
import time
from collections.abc import Callable

from outbox.leader.backends.record import Document, Record, RecordLeases
from outbox.leader.lease import monotonic
from outbox.leader.outcomes import T


class MemoryLeases(RecordLeases):
    """Elects among the threads and tasks that share this object. Nothing outlives it."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._records: dict[str, Document] = {}
        self._origin = round((time.time() - monotonic()) * 1000)

    def _apply(self, name: str, rule: Callable[[Record], T]) -> T:
        with self._lock:
            return super()._apply(name, rule)

    def _read(self, name: str) -> Record:
        now = self._origin + round(monotonic() * 1000)
        return Record(name=name, now=now, stored=copy.deepcopy(self._records.get(name, {})))

    def _read_all(self, prefix: str) -> list[Record]:
        with self._lock:
            return [self._read(name) for name in self._records if name.startswith(prefix)]

    def _write_if_unchanged(self, record: Record) -> bool:
        self._records[record.name] = record.stored  # The lock has kept other writers out.
        return True
