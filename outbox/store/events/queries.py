"""What the poller, the workers and recovery read about events."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import pymongo
from bson import Binary, Int64, ObjectId
from pymongo.change_stream import CollectionChangeStream

from outbox.model.delivery import can_address, identity
from outbox.model.fields import key_spellings, tenant_spellings
from outbox.model.names import DEFAULT_TENANT, Status
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among
from outbox.store.events.candidates import Candidate, Found, Search, Skip
from outbox.store.events.states import ODD_STATUS, ORDER, TO_ROUTE, claimed, expired
from outbox.store.shards import EventRef, Partition, Shards, of_tenants

_WATCH_WAIT_MS = 1000
_WATCH_BATCH = 100
_SHARD_WAIT_MS = 2000
_FIELDS = ("eventId", "tenant", "routingKey", "orderingKey", "seq")
_CANDIDATE: Document = dict.fromkeys(_FIELDS, 1) | {"size": {"$bsonSize": "$$ROOT"}}
_QUEUE_ORDER = ["status", "tenant", "routingKey", "seq", "_id"]
_COMPARABLE = (str, int, float, Int64, ObjectId, Binary, type(None))


class EventState(NamedTuple):
    document_id: Any
    status: Any
    revision: int


class EventQueries:
    """Producers wrote these documents, so any field may be missing or of any type."""

    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._collections = collections
        self._events = collections.events

    def pending(self, search: Search, skip: Skip) -> Found:
        """Pending events in the order of the index: lane by lane, and oldest first in each."""
        query: Document = {"status": TO_ROUTE["status"] | {"$ne": Status.CLAIMED}}
        if search.tenant is None:
            field, passed = "tenant", list(chain(*map(tenant_spellings, search.skip)))
        else:
            field, passed = "routingKey", list(search.skip)
            query |= of_tenants([search.tenant])
        query[field] = {"$nin": passed} | (
            {"$not": {"$lte": search.after[0]}} if search.after else {}
        )
        if skip.document_ids:
            query["_id"] = {"$nin": skip.document_ids}
        if blocked := [key for key in skip.keys if search.covers(key[0])]:
            query["$nor"] = _of_keys(blocked)
        began, limit = time.monotonic(), search.limit
        order = _QUEUE_ORDER if self._shards.is_cluster else None
        rows = self._in_queue(query, _CANDIDATE, order, limit, everywhere=search.tenant is None)
        last = rows[-1].get(field) if len(rows) == limit else ()
        return Found(
            [Candidate.of(row) for row in rows if can_address(row["_id"])],
            len(rows) == limit,
            (last,) if type(last) in _COMPARABLE and can_address(last) else (),
            time.monotonic() - began if blocked else 0.0,
        )

    def claimed(self, events: Sequence[EventRef], token: str) -> Iterator[Document]:
        return self._read(events, claimed(token), None)

    def later_duplicates(self, events: Mapping[str, EventRef]) -> list[str]:
        """Of these claimed events, by identity, those whose eventId an earlier claim has taken.

        Shards keep an eventId unique only under one spelling of its tenant, such as 42 or "42".
        """
        if not self._shards.is_cluster:
            return []
        suspects = {n: one for n, one in events.items() if len(tenant_spellings(one.tenant)) > 1}
        query = of_tenants(one.tenant for one in suspects.values())
        query["outbox.eventId"] = among(one.event_id for one in suspects.values())
        first: dict[tuple[str, str], str] = {}
        for row in self._events.find(query, ["outbox"], hint="key") if suspects else ():
            ours = row["outbox"]
            key, name = (ours["tenant"], ours["eventId"]), identity(ours["origin"], row["_id"])
            first[key] = min(name, first.get(key, name))
        return [name for name, one in suspects.items() if first.get(one[1:], name) < name]

    def unrouted_in_order(self, keys: Collection[tuple[str, str]], limit: int) -> list[Document]:
        """The first pending or claimed events of these pairs of a tenant and an ordering key."""
        query = TO_ROUTE | of_tenants(tenant for tenant, _ in keys)
        query |= {
            "orderingKey": among(chain(*map(key_spellings, {key for _, key in keys}))),
            "$or": _of_keys(keys),
        }
        fields = _CANDIDATE | {"claimToken": 1, "status": 1}
        events = self._collections.snapshot_of(self._events)
        return list(
            events.find(query, fields, sort=ORDER, limit=limit, batch_size=limit, hint="in_order")
        )

    def with_odd_status(self, limit: int) -> list[Document]:
        return list(self._events.find(ODD_STATUS, {"status": 1}, limit=limit).hint("queue"))

    def expired_claims(self, now: datetime, limit: int, partition: Partition) -> list[Document]:
        """Few are CLAIMED at once, so their expiry has no index."""
        fields = ["claimExpiresAt", "claimToken", "outbox.eventId", "tenant"]
        query = expired(now) | partition.events
        return self._in_queue(query, fields, ORDER, limit, everywhere=True)

    def load(self, events: Sequence[EventRef], fields: Any = None) -> Iterator[Document]:
        return self._read(events, {"outbox.origin": PRESENT}, fields)

    def states(self, events: Sequence[EventRef]) -> dict[str, EventState]:
        """Each event's status and revision, keyed by its identity."""
        return {
            identity(row["outbox"]["origin"], row["_id"]): EventState(
                row["_id"], row.get("status"), row["outbox"]["revision"]
            )
            for row in self.load(events, ["status", "outbox"])
        }

    def in_order(self) -> Iterator[Document]:
        """Every event, whatever its status. Use it only on a database as small as a test's."""
        return self._events.find(sort=ORDER)

    def watch_inserts(self, partition: Partition) -> CollectionChangeStream[Document]:
        """Each change has its `wallTime`, and what `Candidate.of` needs in its field `event`."""
        event: Document = {name: f"$fullDocument.{name}" for name in ("_id", *_FIELDS)}
        event["size"] = {"$bsonSize": "$fullDocument"}
        stages: list[Document] = [
            {"$match": {"operationType": "insert"}},
            {"$project": {"event": event, "wallTime": 1}},
        ]
        if partition.of > 1:  # What the server cannot place goes to every poller, to be read there.
            bucket, own = {"$toHashedIndexKey": "$event.tenant"}, partition.buckets
            is_own = {"$and": [{"$gte": [bucket, own[0]]}, {"$lte": [bucket, own[-1]]}]}
            unplaced = {"event.tenant": {"$not": {"$gt": "", "$ne": DEFAULT_TENANT}}}
            stages.append({"$match": {"$or": [unplaced, {"$expr": is_own}]}})
        return self._events.watch(stages, max_await_time_ms=_WATCH_WAIT_MS, batch_size=_WATCH_BATCH)

    def _in_queue(
        self, query: Document, fields: Any, order: Any, limit: int, *, everywhere: bool
    ) -> list[Document]:
        """A search that goes to every shard leaves out a shard that does not answer."""
        find = partial(self._events.find, query, fields, sort=order, limit=limit, batch_size=limit)
        if not (everywhere and self._shards.is_cluster):
            return list(find(hint="queue"))
        with pymongo.timeout(0):  # The client's own limit would replace the query's.
            return list(find(hint="queue", allow_partial_results=True, max_time_ms=_SHARD_WAIT_MS))

    def _read(self, events: Sequence[EventRef], query: Document, fields: Any) -> Iterator[Document]:
        for own in self._shards.event_reads(events):
            yield from self._events.find(
                own | query, fields, batch_size=len(events) + 1, hint=BY_ID
            )


def _of_keys(keys: Collection[tuple[str, str]]) -> list[Document]:
    by_tenant: dict[str, list[str]] = {}
    for tenant, key in keys:
        by_tenant.setdefault(tenant, []).append(key)
    return [
        {
            "tenant": among(tenant_spellings(tenant)),
            "orderingKey": among(chain(*map(key_spellings, own))),
        }
        for tenant, own in by_tenant.items()
    ]
