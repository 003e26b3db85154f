"""Totals that are right across processes: each process adds what it counted to the database."""

import threading
from collections import Counter
from datetime import datetime

from pymongo import UpdateOne

from outbox.store.collections import Collections


class Stats:
    def __init__(self, collections: Collections) -> None:
        self._counters = collections.named("counters")
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, tuple[tuple[str, str], ...]]] = Counter()

    def count(self, name: str, amount: int = 1, **labels: str) -> None:
        """Count in memory. Labels must come from a small fixed set."""
        if amount:
            with self._lock:
                self._counts[name, tuple(sorted(labels.items()))] += amount

    def attempt(self, tenant: str, outcome: str, duration: float, latency: float | None) -> None:
        """Count one attempt. `latency` runs from routing to success, in seconds."""
        self.count("attempts", outcome=outcome)

    def flush(self, now: datetime) -> None:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        updates = [
            UpdateOne({"_id": {"name": name, **dict(labels)}}, {"$inc": {"value": n}}, upsert=True)
            for (name, labels), n in counts.items()
        ]
        if updates:
            self._counters.bulk_write(updates, ordered=False)
