"""Totals that are right across processes: each process adds what it counted to the database."""

import random
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from bson import ObjectId
from pymongo import UpdateOne
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError

from outbox.leader import ElectionEvent
from outbox.model.names import EVERY_TENANT
from outbox.store.catalog.tenants import REMEMBER_ERASURE, Tenants
from outbox.store.collections import Collections, Document, duplicates_in
from outbox.store.monitoring.backlog import Backlogs
from outbox.store.monitoring.health import HealthQueries
from outbox.store.monitoring.series import Sampler, Series, point_key

# These upper bounds are in seconds. They are stored, in milliseconds, as field names.
DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
LATENCY_BUCKETS = (0.01, 0.05, 0.1, 0.25, 1, 5, 30, 300, 3600, 86400)

_TOTALS = "totals"
_WRITER_SLOTS = 256
_TENANTS_PER_FLUSH = 200
# Every tick loses an election somewhere, which alone is not worth a write each time.
_SKIPS_WAIT = timedelta(seconds=15)


def bucket_names(bounds: tuple[float, ...]) -> list[str]:
    return [*(str(round(bound * 1000)) for bound in bounds), "inf"]


_DURATION_PATHS = [f"duration.{name}" for name in bucket_names(DURATION_BUCKETS)]
_LATENCY_PATHS = [f"latency.{name}" for name in bucket_names(LATENCY_BUCKETS)]


class _Addition(NamedTuple):
    key: Document
    amounts: Mapping[str, float]


class _Batch(NamedTuple):
    id: ObjectId
    totals: list[_Addition]
    points: list[_Addition]


class Stats:
    def __init__(self, collections: Collections) -> None:
        self._counters = collections.named("counters")
        self._points = collections.named("series")
        self._erasures = Tenants(collections)
        self.backlogs = Backlogs(collections)
        self.health = HealthQueries(collections)
        self.series = Series(collections)
        self._sampler = Sampler(self.backlogs, self.series)
        self._lock = threading.Lock()
        self._amounts: defaultdict[str, float] = defaultdict(int)
        self._outcomes: defaultdict[str, int] = defaultdict(int)
        self._tenants: dict[str, list[int]] = {}
        self._flushing = threading.Lock()
        self._mark = f"marks.{random.randrange(_WRITER_SLOTS)}"
        self._unconfirmed: _Batch | None = None
        self._flushed_at: datetime | None = None

    def count(self, name: str, amount: int = 1, **labels: str) -> None:
        """Count in memory. Labels must come from a small fixed set."""
        if amount:
            with self._lock:
                self._amounts[".".join((name, *labels.values()))] += amount

    def attempt(self, tenant: str, outcome: str, duration: float, latency: float | None) -> None:
        """Count one attempt. `latency` runs from routing to success, in seconds.

        With the tenant "*" it shows only in the chart of all tenants.
        """
        with self._lock:
            self._outcomes[outcome] += 1
            if tenant != EVERY_TENANT:
                self._tenants.setdefault(tenant, [0, 0])[outcome != "succeeded"] += 1
            amounts = self._amounts
            amounts[_DURATION_PATHS[bisect_left(DURATION_BUCKETS, duration)]] += 1
            amounts["duration.sum"] += duration
            if latency is not None:
                amounts[_LATENCY_PATHS[bisect_left(LATENCY_BUCKETS, latency)]] += 1
                amounts["latency.sum"] += max(latency, 0)

    def observe_election(self, record: ElectionEvent) -> None:
        """Count what happens to the leases of the poll and of recovery, as their observer."""
        if record.kind in ("attempt", "body_duration"):
            return
        job = record.name.rpartition(":")[2].partition("-")[0]  # "recover-2" is one partition's.
        with self._lock:
            self._amounts[f"elections.{job}.{record.kind}"] += 1
            if record.seconds is not None:
                self._amounts[f"elections.{job}.takeover_seconds"] += record.seconds

    def sample(self, now: datetime) -> None:
        """Note the backlog for the charts, if that is due. The leader calls it on every tick."""
        self._sampler.sample(now)

    def flush(self, now: datetime) -> None:
        """Add the counts to the database. After an error, the next call finishes the job."""
        with self._flushing:
            if self._unconfirmed:
                self._write(self._unconfirmed)
            self._drop_erased_tenants(now)
            if batch := self._take(now):
                self._write(batch)

    def totals(self) -> Document:
        """What all processes have flushed, nested by name and label."""
        return self._counters.find_one({"_id": _TOTALS}, {"_id": 0, "marks": 0}) or {}

    def _drop_erased_tenants(self, now: datetime) -> None:
        """A late point would store the name of a tenant again after its erasure."""
        with self._lock:
            tenants = list(islice(self._tenants, _TENANTS_PER_FLUSH))
        since = self._flushed_at or now - REMEMBER_ERASURE
        for tenant in self._erasures.erased_since(tenants, since) if tenants else ():
            with self._lock:
                del self._tenants[tenant]

    def _take(self, now: datetime) -> _Batch | None:
        with self._lock:
            if not self._tenants and all(path.endswith(".skipped") for path in self._amounts):
                recent = self._flushed_at is not None and now < self._flushed_at + _SKIPS_WAIT
                if recent or not self._amounts:
                    return None
            amounts, self._amounts = self._amounts, defaultdict(int)
            outcomes, self._outcomes = self._outcomes, defaultdict(int)
            longest_waiting = list(islice(self._tenants, _TENANTS_PER_FLUSH))
            tenants = {tenant: self._tenants.pop(tenant) for tenant in longest_waiting}
        self._flushed_at = now
        amounts.update({f"attempts.{outcome}": n for outcome, n in outcomes.items()})
        if outcomes:
            succeeded = outcomes["succeeded"]
            tenants[EVERY_TENANT] = [succeeded, sum(outcomes.values()) - succeeded]
        points = [
            _Addition(point_key(tenant, now), {"succeeded": good, "failed": bad})
            for tenant, (good, bad) in tenants.items()
        ]
        return _Batch(ObjectId(), [_Addition({"_id": _TOTALS}, amounts)] if amounts else [], points)

    def _write(self, batch: _Batch) -> None:
        self._unconfirmed = batch
        self._add_once(self._counters, batch.totals, batch.id)
        self._add_once(self._points, batch.points, batch.id)
        self._unconfirmed = None

    def _add_once(
        self, collection: Collection[Document], additions: list[_Addition], batch: ObjectId
    ) -> None:
        """A write that failed may have been applied, so each leaves a mark that stops a repeat."""

        def update(addition: _Addition, *, upsert: bool) -> UpdateOne:
            change = {"$inc": addition.amounts, "$set": {self._mark: batch}}
            return UpdateOne(addition.key | {self._mark: {"$ne": batch}}, change, upsert=upsert)

        if not additions:
            return
        try:
            collection.bulk_write([update(one, upsert=True) for one in additions], ordered=False)
        except BulkWriteError as error:
            # Either the mark is there, or another process has just created the document.
            again = [update(additions[at], upsert=False) for at in duplicates_in(error)]
            collection.bulk_write(again, ordered=False)
