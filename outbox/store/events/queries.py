"""What the poller, the workers and recovery read about events."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from pymongo.change_stream import CollectionChangeStream
from pymongo.collection import Collection as MongoCollection
from pymongo.read_concern import ReadConcern

from outbox.model.delivery import identity
from outbox.model.fields import key_spellings, tenant_spellings
from outbox.model.names import Status
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among, is_standalone
from outbox.store.events.candidates import Candidate
from outbox.store.events.states import ODD_STATUS, ORDER, TO_ROUTE, claimed, expired

_WATCH_WAIT_MS = 1000
_WATCH_BATCH = 100


class EventState(NamedTuple):
    document_id: Any
    status: Any
    revision: int


class Skip(NamedTuple):
    """The pending events that a search steps over."""

    document_ids: list[Any]
    keys: list[tuple[str, str]]  # Each is a tenant and an ordering key.


class EventQueries:
    """Producers wrote these documents, so any field may be missing or of any type."""

    def __init__(self, collections: Collections) -> None:
        self._events = collections.events

    def pending_of(self, tenant: str, skip: Skip, limit: int) -> list[Candidate]:
        """The oldest pending events of one tenant."""
        return self._pending(among(tenant_spellings(tenant)), skip, limit, ORDER)

    def pending_except(self, stored_tenants: list[Any], skip: Skip, limit: int) -> list[Candidate]:
        """Pending events in the order of the index: tenant by tenant, and oldest first in each."""
        return self._pending({"$nin": stored_tenants}, skip, limit, None)

    def claimed(self, ids: Sequence[Any], token: str) -> Iterator[Document]:
        return self._events.find(claimed(ids, token), batch_size=len(ids) + 1, hint=BY_ID)

    def unrouted_in_order(self, keys: Collection[tuple[str, str]], limit: int) -> list[Document]:
        """The first pending or claimed events of these pairs of a tenant and an ordering key."""
        tenants = {tenant for tenant, _ in keys}
        query = TO_ROUTE | {
            "tenant": among(chain(*map(tenant_spellings, tenants))),
            "$or": _of_keys(keys),
        }
        fields = {"tenant": 1, "orderingKey": 1, "claimToken": 1, "status": 1}
        found = self._snapshots.find(query, fields, sort=ORDER, limit=limit, batch_size=limit)
        return list(found.hint("to_route"))

    def with_odd_status(self, limit: int) -> list[Document]:
        return list(self._events.find(ODD_STATUS, {"status": 1}, limit=limit).hint("queue"))

    def expired_claims(self, now: datetime, limit: int) -> list[Document]:
        """They come in routing order. Few are CLAIMED at once, so their expiry has no index."""
        fields = {"claimExpiresAt": 1, "claimToken": 1, "outbox.eventId": 1}
        return list(self._events.find(expired(now), fields, limit=limit).hint("queue"))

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
        event: Document = {name: f"$fullDocument.{name}" for name in ("_id", "eventId", "tenant")}
        event["size"] = {"$bsonSize": "$fullDocument"}
        stages: list[Document] = [
            {"$match": {"operationType": "insert"}},
            {"$project": {"event": event}},
        ]
        return self._events.watch(stages, max_await_time_ms=_WATCH_WAIT_MS, batch_size=_WATCH_BATCH)

    def _pending(
        self, tenants: Document, skip: Skip, limit: int, order: list[tuple[str, int]] | None
    ) -> list[Candidate]:
        status = TO_ROUTE["status"] | {"$ne": Status.CLAIMED}
        query: Document = {"status": status, "tenant": tenants}
        if skip.document_ids:
            query["_id"] = {"$nin": skip.document_ids}
        if skip.keys:
            query["$nor"] = _of_keys(skip.keys)
        fields = {"eventId": 1, "tenant": 1, "size": {"$bsonSize": "$$ROOT"}}
        found = self._events.find(query, fields, sort=order, limit=limit, batch_size=limit)
        return [Candidate.of(row) for row in found.hint("to_route")]

    @cached_property
    def _snapshots(self) -> MongoCollection[Document]:
        """Without a snapshot, a scan could miss an event whose status changes meanwhile."""
        if is_standalone(self._events.database):
            return self._events
        return self._events.with_options(read_concern=ReadConcern("snapshot"))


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
