"""One point a minute for each tenant, and the leader's samples of the backlog."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

import pymongo
from pymongo import UpdateOne
from pymongo.errors import PyMongoError

from outbox.logs import describe
from outbox.model.names import EVERY_TENANT
from outbox.store.catalog.tenants import Tenants
from outbox.store.collections import Collections, Document
from outbox.store.monitoring.backlog import Backlog, Backlogs, Count, EventCounts
from outbox.threads import start_thread

log = logging.getLogger(__name__)

KEEP_POINTS = timedelta(days=2)
LIVE_CAP = 10_000

_MINUTE = timedelta(minutes=1)
_SAMPLE = "sample"
_SAMPLE_CAP = 5_000_000
_SAMPLE_TIMEOUT_SECONDS = 60
_SAMPLE_INTERVAL_SECONDS = 15.0
# The pause after a sample is this many times as long as the sample: 2% of one core at most.
_REST_FACTOR = 50
# A sample stands in for a capped count until this many more should have been taken.
_MISSED_SAMPLES = 3


@dataclass(frozen=True, slots=True)
class Point:
    """One minute. `backlog` and `oldest_due_age` are its highest, or None if nobody sampled."""

    at: datetime
    succeeded: int = 0
    failed: int = 0  # This counts the attempts with any other outcome.
    backlog: int | None = None  # This counts open deliveries, with those in flight.
    oldest_due_age: float | None = None


def point_key(tenant: str, time: datetime) -> Document:
    minute = time.replace(second=0, microsecond=0)
    return {"_id": f"{tenant}:{minute:%Y%m%dT%H%M}", "at": minute}


class Series:
    def __init__(self, collections: Collections) -> None:
        self._points = collections.named("series")
        self._counters = collections.named("counters")
        self._tenants = Tenants(collections)

    def read(self, tenant: str | None, now: datetime, minutes: int) -> list[Point]:
        """Return every one of the last minutes, oldest first. The last is still running."""
        last = point_key(EVERY_TENANT, now)["at"]
        times = [last - _MINUTE * back for back in reversed(range(minutes))]
        overall = self._between(EVERY_TENANT, times[0], last)
        own = overall if tenant is None else self._between(tenant, times[0], last)
        points = []
        for at in times:
            # A sample writes nothing for a tenant without a backlog.
            nothing = 0 if "backlog" in overall.get(at, ()) else None
            row = own.get(at, {})
            backlog, age = row.get("backlog", nothing), row.get("oldestDueAge", nothing)
            points.append(Point(at, row.get("succeeded", 0), row.get("failed", 0), backlog, age))
        return points

    def note_backlogs(self, by_tenant: Mapping[str, tuple[int, float]], now: datetime) -> None:
        erased = self._tenants.erased_since(by_tenant, now)
        updates = []
        for tenant, (size, age) in by_tenant.items():
            if tenant not in erased:
                key = point_key(tenant, now)
                highest = {"backlog": size, "oldestDueAge": age, "at": key["at"]}
                updates.append(UpdateOne({"_id": key["_id"]}, {"$max": highest}, upsert=True))
        self._points.bulk_write(updates, ordered=False)

    def note_counts(self, counts: Mapping[str, int], now: datetime, until: datetime) -> None:
        sample = {"at": now, "goodUntil": until, "counts": counts}
        self._counters.replace_one({"_id": _SAMPLE}, sample, upsert=True)

    def sampled_counts(self, now: datetime) -> dict[str, int]:
        """The full counts of the last sample that met the cap, if it is recent."""
        sample = self._counters.find_one({"_id": _SAMPLE, "goodUntil": {"$gt": now}})
        return dict(sample["counts"]) if sample else {}

    def _between(self, tenant: str, first: datetime, last: datetime) -> dict[datetime, Document]:
        ids = {"$gte": point_key(tenant, first)["_id"], "$lte": point_key(tenant, last)["_id"]}
        found = self._points.find({"_id": ids}, {"marks": 0}, batch_size=KEEP_POINTS // _MINUTE + 1)
        return {row["at"]: row for row in found}


def named_counts(part: Backlog | EventCounts) -> dict[str, Count]:
    """Return the counts, keyed by the names that a sample stores them under."""
    prefix = "events_" if isinstance(part, EventCounts) else ""
    values = {name: getattr(part, name) for name in part.__dataclass_fields__}
    return {prefix + name: value for name, value in values.items() if isinstance(value, Count)}


class Sampler:
    def __init__(self, backlogs: Backlogs, series: Series) -> None:
        self._backlogs = backlogs
        self._series = series
        self._next_at = float("-inf")
        self._noted_minute: datetime | None = None

    def sample(self, now: datetime) -> None:
        started = time.monotonic()
        if started < self._next_at:
            return
        try:
            backlog, counts = self._count(now, LIVE_CAP)
            large = any(count.accuracy != "exact" for count in counts.values())
            if not large:
                self._note(backlog, now)
        finally:
            self._rest(started)
        if large:
            # Counting it all takes a while, in which the caller has other work to do.
            self._next_at = float("inf")
            start_thread("outbox-sample", self._sample_in_full, now, started)

    def _sample_in_full(self, now: datetime, started: float) -> None:
        try:
            with pymongo.timeout(_SAMPLE_TIMEOUT_SECONDS):
                backlog, counts = self._count(now, _SAMPLE_CAP)
                self._note(backlog, now)
                until = now + timedelta(seconds=_MISSED_SAMPLES * _pause(started))
                values = {name: count.value for name, count in counts.items()}
                self._series.note_counts(values, now, until)
        except PyMongoError as error:
            log.warning("could not count the backlog for the charts: %s", describe(error))
        finally:
            self._rest(started)

    def _rest(self, started: float) -> None:
        self._next_at = time.monotonic() + _pause(started)

    def _count(self, now: datetime, cap: int) -> tuple[Backlog, dict[str, Count]]:
        backlog = self._backlogs.of_all(now, cap)
        return backlog, named_counts(backlog) | named_counts(self._backlogs.events(None, cap))

    def _note(self, backlog: Backlog, now: datetime) -> None:
        size = (backlog.total + backlog.in_flight).value
        minute = point_key(EVERY_TENANT, now)["at"]
        if size or minute != self._noted_minute:
            by_tenant = self._by_tenant(now) if size else {}
            by_tenant[EVERY_TENANT] = (size, backlog.oldest_due_age or 0.0)
            self._series.note_backlogs(by_tenant, now)
            self._noted_minute = minute

    def _by_tenant(self, now: datetime) -> dict[str, tuple[int, float]]:
        by_endpoint = self._backlogs.open_by_endpoint(_SAMPLE_CAP)
        due_since = self._backlogs.due_since(now)
        sizes: Counter[str] = Counter()
        since: dict[str, datetime] = {}
        for id_, tenant in self._backlogs.tenants_of(by_endpoint).items():
            sizes[tenant] += by_endpoint[id_]
            since[tenant] = min(since.get(tenant, now), due_since.get(id_, now))
        return {tenant: (n, (now - since[tenant]).total_seconds()) for tenant, n in sizes.items()}


def _pause(started: float) -> float:
    return max(_SAMPLE_INTERVAL_SECONDS, _REST_FACTOR * (time.monotonic() - started))
