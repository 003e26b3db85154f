"""Erasing one event's content, or all of a tenant. Every step may be repeated."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

import pymongo
from pymongo.collection import Collection

from outbox.model.delivery import CANCELLED, ENDPOINT_DELETED, EXPIRED, attempt_id
from outbox.model.names import Status
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among, unset
from outbox.store.events.browse import ERASED_AT, owned_by

ERASED = "erased"
# These are the outbox's own words, which quote neither a payload nor a handler.
HARMLESS_ERRORS = (CANCELLED, ENDPOINT_DELETED, ERASED, EXPIRED)

_BATCH = 200
_DELIVERY_FIELDS = {"attempts": 1, "endpoint": 1}
# Finding the events that were never claimed takes a scan, which outlasts OUTBOX_MONGO_TIMEOUT.
_SCAN_TIMEOUT = 3600


class Erasure:
    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts

    def erase_payloads(self, event_ids: Sequence[Any], now: datetime) -> None:
        """No release sends an event whose `headers` is text, even one that knows no erasure."""
        query = {"_id": among(event_ids), ERASED_AT: ABSENT}
        update = {"$set": {ERASED_AT: now, "headers": ERASED}, "$unset": unset("payload")}
        self._events.update_many(query, update, hint=BY_ID)

    def open_deliveries(self, event_ids: Sequence[Any]) -> list[str]:
        """Return the deliveries that wait, run, or block their ordering key."""
        is_open = {"status": among([Status.PENDING, Status.CLAIMED])}
        query = {"event": among(event_ids), "$or": [is_open, {"headOf": PRESENT}]}
        return self._deliveries.distinct("_id", query)

    def is_being_sent(self, event_ids: Sequence[Any]) -> bool:
        query = {"event": among(event_ids), "status": Status.CLAIMED}
        return self._deliveries.find_one(query, {"_id": 1}) is not None

    def erase_responses(self, event_ids: Sequence[Any]) -> None:
        """Remove what receivers and handlers said, since they may quote the payload."""
        of_events = {"event": among(event_ids)}
        error = {"lastError": {"$exists": True, "$nin": list(HARMLESS_ERRORS)}}
        erased = {"$set": {"lastError": ERASED}}
        for rows in _batches(self._deliveries.find(of_events, _DELIVERY_FIELDS)):
            attempts = self._erase_copies_on_endpoints(rows)
            self._attempts.update_many(attempts, {"$unset": unset("response")})
            self._attempts.update_many(attempts | {"error": PRESENT}, {"$set": {"error": ERASED}})
        self._deliveries.update_many(of_events | error, erased)
        # The new revision stops a poller from writing an error that it read before this.
        claimed = {"_id": among(event_ids), "outbox.revision": {"$type": "int"}}
        self._events.update_many(claimed, {"$inc": {"outbox.revision": 1}}, hint=BY_ID)
        self._events.update_many({"_id": among(event_ids)} | error, erased, hint=BY_ID)

    def remove_tokens(self, tenant: str) -> None:
        self._collections.named("tokens").delete_many({"tenant": tenant})

    def remove_events(self, tenant: str, removed: Callable[[int], object]) -> None:
        self._remove(self._events, owned_by(tenant), lambda rows: None, removed)

    def remove_deliveries(self, tenant: str, removed: Callable[[int], object]) -> None:
        """Remove those that no worker holds. Attempts go first, so a crash orphans none."""

        def remove_attempts(rows: list[Document]) -> None:
            self._attempts.delete_many(self._erase_copies_on_endpoints(rows))

        idle = {"tenant": tenant, "run": ABSENT}
        self._remove(self._deliveries, idle, remove_attempts, removed)

    def has_deliveries(self, tenant: str) -> bool:
        return self._deliveries.find_one({"tenant": tenant}, {"_id": 1}) is not None

    def remove_the_rest(self, tenant: str) -> None:
        """The audit log keeps who did what and when, but no longer to what."""
        named = self._collections.named
        with pymongo.timeout(_SCAN_TIMEOUT):
            for name in ("bindings", "exchanges"):
                named(name).delete_many({"tenant": tenant})
            for name in ("queues", "series"):
                named(name).delete_many({"_id": {"$gt": f"{tenant}:", "$lt": f"{tenant};"}})
            blank = {"$set": {"subject": "", "details": {}}}
            named("audit").update_many({"tenant": tenant}, blank)

    def _erase_copies_on_endpoints(self, deliveries: list[Document]) -> Document:
        """An endpoint keeps a copy of its latest error. Returns the query for the attempts."""
        ids = (attempt_id(row["_id"], n + 1) for row in deliveries for n in range(row["attempts"]))
        attempts = {"_id": among(ids)}
        copies = {
            "_id": among({row["endpoint"] for row in deliveries}),
            "lastError": among(self._attempts.distinct("error", attempts)),
        }
        self._collections.endpoints.update_many(copies, {"$set": {"lastError": ERASED}})
        return attempts

    def _remove(
        self,
        collection: Collection[Document],
        query: Document,
        before: Callable[[list[Document]], object],
        removed: Callable[[int], object],
    ) -> None:
        with pymongo.timeout(_SCAN_TIMEOUT):
            for rows in _batches(collection.find(query, _DELIVERY_FIELDS, batch_size=_BATCH)):
                before(rows)
                still = {"_id": among(row["_id"] for row in rows)} | query
                removed(collection.delete_many(still, hint=BY_ID).deleted_count)


def _batches(rows: Iterator[Document]) -> Iterator[list[Document]]:
    while batch := list(islice(rows, _BATCH)):
        yield batch
