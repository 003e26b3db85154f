"""Dividing the tenants among pollers and shards, and aiming each query at one shard.

A tenant's bucket is a hash of its name. A poller serves a range of buckets, and a shard holds one.
Events are sharded by their hashed `tenant`, which is that same number. A delivery and its attempts
store the bucket of their endpoint's tenant, so a delivery's id is enough to find it.

A write names exactly one value of the shard key. MongoDB sends any other to every shard, without
checking where the data is, and may then miss or miscount documents that the balancer is moving.
On a replica set, none of this adds a condition or a call.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import pymongo
from pymongo.collection import Collection as MongoCollection

from outbox.model.delivery import can_address
from outbox.model.fields import tenant_spellings
from outbox.model.names import EVERY_TENANT, LOWEST_BUCKET, bucket_of, partition_of, range_of
from outbox.store.collections import BY_ID, Collections, Document, Update, among, update_each

LAYOUT = {"_id": "shards"}
TASK_LINES = "task"  # All tasks share ordering keys, so their lines have this for an endpoint.
_FORGET_AFTER_SECONDS = 60.0


class EventRef(NamedTuple):
    document_id: Any
    tenant: str  # A malformed tenant is empty here.
    event_id: str = ""


class Partition(NamedTuple):
    """The share of the tenants that one poller serves, or that one shard holds."""

    slot: int = 0
    of: int = 1

    def owns(self, tenant: str) -> bool:
        """Any poller may take an event whose tenant is malformed, since that only fails it."""
        return self.of == 1 or not tenant or partition_of(tenant, self.of) == self.slot

    @property
    def buckets(self) -> range:
        starts = (-(-slot * 2**64 // self.of) for slot in (self.slot, self.slot + 1))
        return range(*(LOWEST_BUCKET + start for start in starts))

    @property
    def deliveries(self) -> Document:
        return _between("bucket", self.buckets) if self.of > 1 else {}

    @property
    def events(self) -> Document:
        """The first partition also has the events to which no claim has given a bucket."""
        if self.slot:
            return _between("outbox.bucket", self.buckets)
        return {"outbox.bucket": {"$not": {"$gte": self.buckets.stop}}} if self.of > 1 else {}


EVERYTHING = Partition()


class Shards:
    """A name is the id of an endpoint, or contains one: a delivery's id, a lane or a line."""

    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._buckets: dict[str, int] = {}
        self._count = 0
        self._forget_at = 0.0

    @cached_property
    def is_cluster(self) -> bool:
        client = self._collections.db.client
        with pymongo.timeout(client.options.timeout):  # `is_mongos` ignores the client's own limit.
            return bool(client.is_mongos or client.options.load_balanced)

    def buckets(self, names: Iterable[str]) -> dict[str, int | None]:
        """The bucket of each name, or None if its endpoint is deleted."""
        self._forget_if_old()
        known = self._buckets
        endpoints = {name: name.partition(":")[0].rpartition("-")[2] for name in names}
        if missing := set(endpoints.values()) - known.keys():
            found = self._collections.endpoints.find({"_id": among(missing)}, ["tenant"])
            known.update({row["_id"]: bucket_of(row["tenant"]) for row in found.hint(BY_ID)})
        return {name: known.get(endpoint_id) for name, endpoint_id in endpoints.items()}

    def aim(self, name: str) -> Document:
        """The condition that sends a read for this name to its shard."""
        bucket = self.buckets([name])[name] if self.is_cluster else None
        return {} if bucket is None else {"bucket": bucket}

    def shard_of(self, bucket: int) -> int:
        """The number of the shard that `outbox init --shard` gave this bucket to."""
        return range_of(bucket, self._shard_count())

    def partition_reads(self, partition: Partition) -> list[Document]:
        """For each shard, the condition that matches the partition's deliveries there."""
        if (count := self._shard_count()) == 1:
            return [partition.deliveries]
        own = partition.buckets
        shards = (Partition(slot, count).buckets for slot in range(count))
        shared = (range(max(own.start, one.start), min(own.stop, one.stop)) for one in shards)
        return [_between("bucket", buckets) for buckets in shared if buckets]

    def delivery_reads(self, field: str, names: Collection[str]) -> list[Document]:
        """For each shard, the condition that matches these names in `field` there."""
        if not self.is_cluster:
            return [{field: among(names)}] if names else []
        groups: dict[int | None, dict[str, int | None]] = defaultdict(dict)
        for name, bucket in self.buckets(names).items():
            groups[None if bucket is None else self.shard_of(bucket)][name] = bucket
        return [
            {field: among(own)} | ({} if shard is None else {"bucket": among({*own.values()})})
            for shard, own in groups.items()
        ]

    def delivery_writes(self, query: Document) -> list[Document]:
        """Split a query for a list of ids into one query for each bucket."""
        if not self.is_cluster:
            return [query]
        groups: dict[int | None, list[str]] = defaultdict(list)
        for id_, bucket in self.buckets(query["_id"]["$in"]).items():
            groups[bucket].append(id_)
        unknown = groups.pop(None, None)
        writes = [query | {"_id": among(ids), "bucket": bucket} for bucket, ids in groups.items()]
        if unknown:
            writes += self.located(self._collections.deliveries, query | {"_id": among(unknown)})
        return writes

    def event_reads(self, events: Collection[EventRef]) -> list[Document]:
        """For each shard, the condition that matches these events there."""
        if not (self.is_cluster and all(event.tenant for event in events)):
            return [_by_id(events)] if events else []
        groups: dict[int, list[EventRef]] = defaultdict(list)
        for event in events:
            groups[self.shard_of(bucket_of(event.tenant))].append(event)
        return [_by_id(own) | of_tenants(one.tenant for one in own) for own in groups.values()]

    def event_writes(self, events: Collection[EventRef]) -> list[Document]:
        """One query for each way in which a producer may have spelled each tenant."""
        if not self.is_cluster:
            return [_by_id(events)] if events else []
        groups: dict[str, list[EventRef]] = defaultdict(list)
        for event in events:
            groups[event.tenant].append(event)
        malformed = groups.pop("", None)
        writes = [
            _by_id(own) | {"tenant": spelling}
            for tenant, own in groups.items()
            for spelling in tenant_spellings(tenant)
        ]
        if malformed:
            writes += self.located(self._collections.events, _by_id(malformed))
        return writes

    def located(self, collection: MongoCollection[Document], query: Document) -> list[Document]:
        """Split a query by `_id` for writing, by asking every shard where the documents are."""
        if not self.is_cluster:
            return [query]
        key = "tenant" if collection.name == self._collections.events.name else "bucket"
        stages: list[Document] = [
            {"$match": query},
            {"$group": {"_id": f"${key}", "ids": {"$push": "$_id"}}},
        ]
        writes = []
        for place in collection.aggregate(stages, hint=BY_ID):
            aim = {key: {"$eq": place["_id"]}} if can_address(place["_id"]) else {}
            writes.append(query | {"_id": among(place["ids"])} | aim)
        return writes

    def update(self, collection: MongoCollection[Document], query: Document, update: Update) -> int:
        """Update by `_id` wherever the documents are, and return how many matched."""
        return update_each(collection, [(own, update) for own in self.located(collection, query)])

    def delete(self, collection: MongoCollection[Document], query: Document) -> int:
        """Delete by `_id` wherever the documents are, and return how many that were."""
        places = self.located(collection, query)
        return sum(collection.delete_many(own, hint=BY_ID).deleted_count for own in places)

    def _shard_count(self) -> int:
        if not self.is_cluster:
            return 1
        self._forget_if_old()
        if not (count := self._count):
            layout = self._collections.meta.find_one(LAYOUT)
            self._count = count = layout["count"] if layout else 1
        return count

    def _forget_if_old(self) -> None:
        if time.monotonic() >= self._forget_at:
            self._buckets, self._count = {TASK_LINES: bucket_of(EVERY_TENANT)}, 0
            self._forget_at = time.monotonic() + _FORGET_AFTER_SECONDS


def of_tenants(tenants: Iterable[str]) -> Document:
    """Match the events of these tenants, however their producers spelled them."""
    return {"tenant": among(one for tenant in {*tenants} for one in tenant_spellings(tenant))}


def _by_id(events: Iterable[EventRef]) -> Document:
    return {"_id": among(event.document_id for event in events)}


def _between(field: str, buckets: range) -> Document:
    return {field: {"$gte": buckets[0], "$lte": buckets[-1]}}
