"""What is stored about a tenant as a whole: its limits, and how much of its rate it has used."""

from datetime import datetime, timedelta
from typing import NamedTuple

from pymongo import WriteConcern

from outbox.model.endpoint import Kind
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import PRESENT, Collections, Document, among, unset

# A tenant may run this far ahead of its publish rate.
BURST = timedelta(seconds=1)


class Limits(NamedTuple):
    max_concurrency: int | None = None
    publish_rate: float | None = None


class Tenants:
    def __init__(self, collections: Collections) -> None:
        self._tenants = collections.named("tenants")
        # A failover may forget the last second of use, which is not worth a wait on each request.
        self._usage = self._tenants.with_options(write_concern=WriteConcern(1))
        self._endpoints = collections.endpoints

    def limits(self, tenant: str) -> Limits:
        """Where the tenant has no limit of its own, the default for all applies."""
        found = self._tenants.find({"_id": among([EVERY_TENANT, tenant])})
        merged: Document = {}
        for row in sorted(found, key=lambda row: row["_id"] == tenant):
            merged |= row
        return Limits(merged.get("maxConcurrency"), merged.get("publishRate"))

    def set_limits(self, tenant: str, limits: Limits) -> None:
        fields = dict(zip(("maxConcurrency", "publishRate"), limits, strict=True))
        given = {name: value for name, value in fields.items() if value is not None}
        update = {"$set": given, "$unset": unset(*fields.keys() - given.keys())}
        self._tenants.update_one({"_id": tenant}, update, upsert=True)
        # What was used under the old rate must not be held against the new one.
        affected = {} if tenant == EVERY_TENANT else {"_id": tenant}
        self._tenants.update_many(affected, {"$unset": unset("publishedUntil")})

    def use_rate(self, tenant: str, seconds: float, now: datetime) -> float:
        """Spend `seconds` of the tenant's publish rate and return 0, or return how long to wait.

        `publishedUntil` is when the events so far would all have passed at that rate. It is kept
        in Unix seconds, since one event of a high rate takes less than a date's millisecond.
        """
        start = now.timestamp()
        last_chance = start + BURST.total_seconds()
        until = {"$max": ["$publishedUntil", start]}
        spent = {"$cond": [{"$lt": [until, last_chance]}, {"$add": [until, seconds]}, until]}
        before = self._usage.find_one_and_update(
            {"_id": tenant}, [{"$set": {"publishedUntil": spent}}], upsert=True
        )
        ahead: float = (before or {}).get("publishedUntil", start) - last_chance
        return max(ahead, 0.001) if ahead >= 0 else 0.0

    def names(self, prefix: str, after: str, limit: int) -> list[str]:
        """Return the first tenants after `after` that have an endpoint, at one index key each."""
        stages: list[Document] = [
            {
                "$match": {
                    "tenant": {"$gt": max(after, EVERY_TENANT), "$gte": prefix, "$lt": f"{prefix}~"}
                }
            },
            {"$group": {"_id": "$tenant"}},
            {"$sort": {"_id": 1}},
            {"$limit": limit},
        ]
        return [row["_id"] for row in self._endpoints.aggregate(stages)]

    def webhook_ids(self, tenant: str) -> frozenset[str]:
        return frozenset(self._endpoints.distinct("_id", {"tenant": tenant, "kind": Kind.WEBHOOK}))

    def shared_endpoint_ids(self) -> frozenset[str]:
        """Return the endpoints for every tenant, apart from handlers."""
        query = {"tenant": EVERY_TENANT, "kind": {"$ne": Kind.HANDLER}}
        return frozenset(self._endpoints.distinct("_id", query))

    def begin_erasure(self, tenant: str, now: datetime) -> None:
        self._tenants.update_one({"_id": tenant}, {"$min": {"erasingSince": now}}, upsert=True)

    def end_erasure(self, tenant: str) -> None:
        self._tenants.delete_one({"_id": tenant})

    def being_erased(self) -> list[str]:
        return sorted(self._tenants.distinct("_id", {"erasingSince": PRESENT}))
