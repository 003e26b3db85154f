"""What is stored about a tenant as a whole: its limits, and how much of its rate it has used."""

import hashlib
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from pydantic.alias_generators import to_camel
from pymongo import WriteConcern

from outbox.model.endpoint import Kind
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among, unset

# A tenant may run this many seconds ahead of its publish rate.
_PUBLISH_BURST_SECONDS = 1.0
# The hash of an erased tenant's name is kept for this long, which no request or count outlasts.
REMEMBER_ERASURE = timedelta(hours=1)


class Limits(NamedTuple):
    max_concurrency: int = 100
    publish_rate: float | None = None
    max_endpoints: int = 100
    max_timeout: float = 30
    test_rate: float = 1


_STORED = {to_camel(name): name for name in Limits._fields}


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
        return Limits(**{name: merged[key] for key, name in _STORED.items() if key in merged})

    def own_limits(self, tenant: str) -> dict[str, float]:
        row = self._tenants.find_one({"_id": tenant}) or {}
        return {name: row[key] for key, name in _STORED.items() if key in row}

    def set_limits(self, tenant: str, limits: Mapping[str, float]) -> None:
        """`limits` has the stored names. Those that it lacks return to their defaults."""
        update = {"$set": limits, "$unset": unset(*_STORED.keys() - limits.keys())}
        self._tenants.update_one({"_id": tenant}, update, upsert=True)
        # What was used under the old rate must not be held against the new one.
        affected = {} if tenant == EVERY_TENANT else {"_id": tenant}
        self._tenants.update_many(affected, {"$unset": unset("publishedUntil", "testedUntil")})

    def use_rate(self, tenant: str, seconds: float, now: datetime) -> float:
        """Spend `seconds` of the tenant's publish rate and return 0, or return how long to wait."""
        return self._spend(tenant, "publishedUntil", seconds, _PUBLISH_BURST_SECONDS, now)

    def use_test_rate(self, tenant: str, seconds: float, burst: float, now: datetime) -> float:
        return self._spend(tenant, "testedUntil", seconds, burst, now)

    def _spend(self, tenant: str, field: str, seconds: float, burst: float, now: datetime) -> float:
        """`field` holds when the events so far would all have passed at the rate.

        It is kept in Unix seconds, since one event of a high rate takes less than a millisecond.
        """
        start = now.timestamp()
        last_chance = start + burst
        until = {"$max": [f"${field}", start]}
        spent = {"$cond": [{"$lt": [until, last_chance]}, {"$add": [until, seconds]}, until]}
        before = self._usage.find_one_and_update(
            {"_id": tenant}, [{"$set": {field: spent}}], upsert=True
        )
        ahead: float = (before or {}).get(field, start) - last_chance
        return max(ahead, 0.001) if ahead >= 0 else 0.0

    def names(self, prefix: str, after: str, limit: int) -> list[str]:
        """Return the first tenants after `after` that have an endpoint, at one index key each."""
        names = {"$gt": max(after, EVERY_TENANT), "$gte": prefix, "$lt": f"{prefix}~"}
        stages: list[Document] = [
            {"$match": {"tenant": names}},
            {"$group": {"_id": "$tenant"}},
            {"$sort": {"_id": 1}},
            {"$limit": limit},
        ]
        return [row["_id"] for row in self._endpoints.aggregate(stages)]

    def hidden_endpoint_ids(self) -> frozenset[str]:
        """Return the endpoints for every tenant, apart from handlers, and also the deleted ones."""
        query = {"tenant": EVERY_TENANT, "kind": {"$ne": Kind.HANDLER}}
        ids = self._endpoints.distinct("_id", query)
        return frozenset(ids + self._tenants.distinct("deletedHidden", {"_id": EVERY_TENANT}))

    def keep_hidden(self, endpoint_id: str) -> None:
        """Call it before deleting a hidden endpoint, since its deliveries outlive it."""
        update = {"$addToSet": {"deletedHidden": endpoint_id}}
        self._tenants.update_one({"_id": EVERY_TENANT}, update, upsert=True)

    def begin_erasure(self, tenant: str, now: datetime) -> None:
        self._tenants.update_one({"_id": tenant}, {"$min": {"erasingSince": now}}, upsert=True)

    def end_erasure(self, tenant: str, now: datetime) -> None:
        erased = {"$max": {"erasedAt": now}}
        self._tenants.update_one({"_id": _erasure_id(tenant)}, erased, upsert=True)
        self._tenants.delete_one({"_id": tenant})

    def erased_since(self, tenants: Collection[str], since: datetime) -> set[str]:
        """Return those of the tenants whose erasure is under way, or ended after `since`."""
        names = {id_: tenant for tenant in tenants for id_ in (tenant, _erasure_id(tenant))}
        signs = [{"erasingSince": PRESENT}, {"erasedAt": {"$gt": since}}]
        found = self._tenants.find({"_id": among(names), "$or": signs}, ["_id"], hint=BY_ID)
        return {names[row["_id"]] for row in found}

    def being_erased(self) -> list[str]:
        return sorted(self._tenants.distinct("_id", {"erasingSince": PRESENT}))


def _erasure_id(tenant: str) -> str:
    return f"erased:{hashlib.sha256(tenant.encode()).hexdigest()}"
