"""What the poller, the workers and recovery read about events."""

import time
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from bson import Binary, Int64, ObjectId
from pymongo.change_stream import CollectionChangeStream

from outbox.model.delivery import identity
from outbox.model.fields import key_spellings, tenant_spellings
from outbox.model.names import Status
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among
from outbox.store.events.candidates import Candidate, Found, Search, Skip, can_address
from outbox.store.events.states import ODD_STATUS, ORDER, TO_ROUTE, claimed, expired

_WATCH_WAIT_MS = 1000
_WATCH_BATCH = 100
_FIELDS = ("eventId", "tenant", "routingKey", "orderingKey", "seq")
_CANDIDATE: Document = dict.fromkeys(_FIELDS, 1) | {"size": {"$bsonSize": "$$ROOT"}}
_COMPARABLE = (str, int, float, Int64, ObjectId, Binary, type(None))


class EventState(NamedTuple):
    document_id: Any
    status: Any
    revision: int


class EventQueries:
    """Producers wrote these documents, so any field may be missing or of any type."""

    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._events = collections.events

    def pending(self, search: Search, skip: Skip) -> Found:
        """Pending events in the order of the index: lane by lane, and oldest first in each."""
        query: Document = {"status": TO_ROUTE["status"] | {"$ne": Status.CLAIMED}}
        if search.tenant is None:
            field, passed = "tenant", list(chain(*map(tenant_spellings, search.skip)))
        else:
            field, passed = "routingKey", list(search.skip)
            query["tenant"] = among(tenant_spellings(search.tenant))
        query[field] = {"$nin": passed} | (
            {"$not": {"$lte": search.after[0]}} if search.after else {}
        )
        if skip.document_ids:
            query["_id"] = {"$nin": skip.document_ids}
        if skip.keys:
            query["$nor"] = _of_keys(skip.keys)
        began, limit = time.monotonic(), search.limit
        rows = list(
            self._events.find(query, _CANDIDATE, limit=limit, batch_size=limit, hint="queue")
        )
        last = rows[-1].get(field) if len(rows) == limit else ()
        return Found(
            [Candidate.of(row) for row in rows if can_address(row["_id"])],
            len(rows) == limit,
            (last,) if type(last) in _COMPARABLE and can_address(last) else (),
            time.monotonic() - began,
        )

    def claimed(self, ids: Sequence[Any], token: str) -> Iterator[Document]:
        return self._events.find(claimed(ids, token), batch_size=len(ids) + 1, hint=BY_ID)

    def unrouted_in_order(self, keys: Collection[tuple[str, str]], limit: int) -> list[Document]:
        """The first pending or claimed events of these pairs of a tenant and an ordering key."""
        query = TO_ROUTE | {
            "tenant": among(chain(*map(tenant_spellings, {tenant for tenant, _ in keys}))),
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

    def expired_claims(self, now: datetime, limit: int) -> list[Document]:
        """Few are CLAIMED at once, so their expiry has no index."""
        fields = {"claimExpiresAt": 1, "claimToken": 1, "outbox.eventId": 1}
        return list(self._events.find(expired(now), fields, sort=ORDER, limit=limit).hint("queue"))

    def load(self, ids: Sequence[Any], fields: Document | None = None) -> Iterator[Document]:
        query = {"_id": among(ids), "outbox.origin": PRESENT}
        return self._events.find(query, fields, batch_size=len(ids) + 1).hint(BY_ID)

    def states(self, ids: Sequence[Any]) -> dict[str, EventState]:
        """Each event's status and revision, keyed by its identity."""
        return {
            identity(row["outbox"]["origin"], row["_id"]): EventState(
                row["_id"], row.get("status"), row["outbox"]["revision"]
            )
            for row in self.load(ids, {"status": 1, "outbox": 1})
        }

    def in_order(self) -> Iterator[Document]:
        """Every event, whatever its status. Use it only on a database as small as a test's."""
        return self._events.find(sort=ORDER)

    def watch_inserts(self) -> CollectionChangeStream[Document]:
        """Each change has what `Candidate.of` needs in its field `event`."""
        event: Document = {name: f"$fullDocument.{name}" for name in ("_id", *_FIELDS)}
        event["size"] = {"$bsonSize": "$fullDocument"}
        stages: list[Document] = [
            {"$match": {"operationType": "insert"}},
            {"$project": {"event": event}},
        ]
        return self._events.watch(stages, max_await_time_ms=_WATCH_WAIT_MS, batch_size=_WATCH_BATCH)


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
