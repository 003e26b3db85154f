"""Erasing one event's content, or all of a tenant. Every step may be repeated."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, cast

import pymongo
from pymongo.collection import Collection

from outbox.model.delivery import (
    CANCELLED,
    ENDPOINT_DELETED,
    EXPIRED,
    Run,
    attempt_ids,
    can_address,
)
from outbox.model.event import KNOWN_FIELDS
from outbox.model.names import EVERY_TENANT, Status
from outbox.model.tasks import TASKS_TENANT
from outbox.store.collections import (
    ABSENT,
    BY_ID,
    PRESENT,
    Collections,
    Document,
    among,
    ids_under,
    in_batches,
    in_timed_batches,
    unset,
)
from outbox.store.deliveries.rows import DeliveryRow, of_events
from outbox.store.events.browse import ERASED_AT, owned_by
from outbox.store.events.retention import identity_of
from outbox.store.shards import Shards

ERASED = "erased"
# These are the outbox's own words, which quote neither a payload nor a handler.
HARMLESS_ERRORS = (CANCELLED, ENDPOINT_DELETED, ERASED, EXPIRED)

_BATCH = 200
_DELIVERY_FIELDS = {"attempts": 1, "endpoint": 1}
# Finding the events that were never claimed takes a scan, which outlasts OUTBOX_MONGO_TIMEOUT.
_SCAN_TIMEOUT_SECONDS = 3600


class Erasure:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._collections = collections
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts

    def erase_payloads(self, event_ids: Sequence[Any], now: datetime) -> None:
        """Keep the outbox's own fields alone, since a producer may have added any other."""
        kept = dict.fromkeys(KNOWN_FIELDS - {"payload", "headers"} | {"duplicateOf"}, 1)
        update = [{"$project": kept | {ERASED_AT: {"$ifNull": [f"${ERASED_AT}", now]}}}]
        self._shards.update(self._events, {"_id": among(event_ids)}, update)

    def identities(self, event_ids: Sequence[Any]) -> list[str]:
        found = self._events.find({"_id": among(event_ids)}, ["outbox"], hint=BY_ID)
        return [identity for event in found if (identity := identity_of(event))]

    def open_deliveries(self, identities: Sequence[str]) -> list[str]:
        """Return the deliveries that wait, run, or block their ordering key."""
        is_open = {"status": among([Status.PENDING, Status.CLAIMED])}
        query = of_events(identities) | {"$or": [is_open, {"headOf": PRESENT}]}
        return [row["_id"] for row in self._deliveries.find(query, ["_id"], hint=BY_ID)]

    def being_sent(self, identities: Sequence[str]) -> list[DeliveryRow]:
        query = of_events(identities) | {"status": Status.CLAIMED}
        return cast(list[DeliveryRow], list(self._deliveries.find(query, hint=BY_ID)))

    def running_of(self, tenant: str) -> list[DeliveryRow]:
        found = self._deliveries.find({"tenant": tenant, "run": PRESENT})
        return cast(list[DeliveryRow], list(found))

    def erase_responses(self, event_ids: Sequence[Any], identities: Sequence[str]) -> None:
        """Remove what receivers and handlers said, since they may quote the payload."""
        theirs = of_events(identities)
        error = {"lastError": {"$exists": True, "$nin": list(HARMLESS_ERRORS)}}
        erased = {"$set": {"lastError": ERASED}}
        for rows in in_batches(self._deliveries.find(theirs, _DELIVERY_FIELDS, hint=BY_ID), _BATCH):
            attempts = self._erase_copies_on_endpoints(rows)
            self._shards.update(self._attempts, attempts, {"$unset": unset("response")})
            self._shards.update(
                self._attempts, attempts | {"error": PRESENT}, {"$set": {"error": ERASED}}
            )
        self._shards.update(self._deliveries, theirs | error, erased)
        # The new revision stops a poller from writing an error that it read before this.
        claimed = {"_id": among(event_ids), "outbox.revision": {"$type": "int"}}
        self._shards.update(self._events, claimed, {"$inc": {"outbox.revision": 1}})
        self._shards.update(self._events, {"_id": among(event_ids)} | error, erased)

    def erase_late_responses(self, runs: Sequence[Run]) -> None:
        """An erasure does not wait for a worker whose claim has ended, so the worker does this."""
        query = {"_id": among(run.event_document_id for run in runs), ERASED_AT: PRESENT}
        if erased := [row["_id"] for row in self._events.find(query, ["_id"], hint=BY_ID)]:
            self.erase_responses(erased, self.identities(erased))
        ids = {"_id": among(run.delivery_id for run in runs)}
        stored = {row["_id"] for row in self._deliveries.find(ids, ["_id"], hint=BY_ID)}
        if gone := [
            {"_id": run.delivery_id, "attempts": run.attempt, "endpoint": run.endpoint_id}
            for run in runs
            if run.delivery_id not in stored
        ]:
            self._shards.delete(self._attempts, self._erase_copies_on_endpoints(gone))

    def remove_tokens(self, tenant: str) -> None:
        self._collections.named("tokens").delete_many({"tenant": tenant})

    def remove_events(self, tenant: str, now: datetime, removed: Callable[[int], object]) -> bool:
        """Returns whether there were any. One with a live claim stays, without its content.

        Its poller may hold its deliveries in memory, and only the claim shows that they will come.
        """
        idle = {"$nor": [{"status": Status.CLAIMED, "claimExpiresAt": {"$gt": now}}]}
        found = has_odd_ids = False
        for rows in self._scan(self._events, owned_by(tenant)):
            found, ids = True, [row["_id"] for row in rows if can_address(row["_id"])]
            has_odd_ids |= len(ids) < len(rows)
            count = self._shards.delete(self._events, {"_id": among(ids)} | owned_by(tenant) | idle)
            if count < len(ids):
                self.erase_payloads(ids, now)
            removed(count)
        if has_odd_ids:
            removed(self._shards.delete(self._events, owned_by(tenant) | idle))
        return found

    def remove_late(self, tenant: str, event_ids: Sequence[Any]) -> None:
        """Take back what a request has stored while its tenant was erased."""
        self._shards.delete(self._events, {"_id": among(event_ids)})
        self._collections.named("tenants").delete_one({"_id": tenant, "erasingSince": ABSENT})

    def remove_deliveries(self, tenant: str, removed: Callable[[int], object]) -> None:
        """Remove those that no worker holds. Attempts go first, so a crash orphans none."""
        idle = {"tenant": tenant, "run": ABSENT}
        for rows in self._scan(self._deliveries, idle):
            self._shards.delete(self._attempts, self._erase_copies_on_endpoints(rows))
            still = {"_id": among(row["_id"] for row in rows)} | idle
            removed(self._shards.delete(self._deliveries, still))

    def has_deliveries(self, tenant: str) -> bool:
        return self._deliveries.find_one({"tenant": tenant}, {"_id": 1}) is not None

    def remove_the_rest(self, tenant: str) -> None:
        """The audit log keeps who did what and when, but no longer to what."""
        named = self._collections.named
        with pymongo.timeout(_SCAN_TIMEOUT_SECONDS):
            for name in ("bindings", "exchanges"):
                named(name).delete_many({"tenant": tenant})
            for name in ("queues", "series"):
                named(name).delete_many({"_id": ids_under(tenant)})
            # Their latest error may quote an event of the tenant that is gone already.
            shared = {"tenant": among([EVERY_TENANT, TASKS_TENANT]), "lastError": PRESENT}
            self._collections.endpoints.update_many(shared, {"$set": {"lastError": ERASED}})
            blank = {"$set": {"subject": "", "details": {}}, "$unset": {"actorName": ""}}
            named("audit").update_many({"tenant": tenant}, blank)

    def _erase_copies_on_endpoints(self, deliveries: list[Document]) -> Document:
        """An endpoint keeps a copy of its latest error. Returns the query for the attempts."""
        ids = (id_ for row in deliveries for id_ in attempt_ids(row["_id"], row["attempts"]))
        attempts = {"_id": among(ids)}
        copies = {
            "_id": among({row["endpoint"] for row in deliveries}),
            "lastError": among(self._attempts.distinct("error", attempts)),
        }
        self._collections.endpoints.update_many(copies, {"$set": {"lastError": ERASED}})
        return attempts

    def _scan(self, collection: Collection[Document], query: Document) -> Iterator[list[Document]]:
        rows = collection.find(query, _DELIVERY_FIELDS, batch_size=_BATCH)
        return in_timed_batches(rows, _BATCH, _SCAN_TIMEOUT_SECONDS)
