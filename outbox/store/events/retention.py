"""Removing finished events with their deliveries and attempts, and keeping dead letters.

An event is removed whole or kept whole, and one write to the event decides which. Removal deletes
the event first, on the condition that its `retainFrom` is old. A replay or a backfill first calls
`keep`, which makes `retainFrom` new, and then opens deliveries only for the events that are there.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from outbox.model.delivery import IDENTITY_LENGTH, attempt_ids, id_bytes, identity, time_prefix
from outbox.model.names import EVERY_TENANT, Status
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.store.catalog.event_types import EventTypeCatalog
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among
from outbox.store.deliveries.rows import of_events
from outbox.store.events.states import ANNOUNCED, DEAD_LETTER, UNANNOUNCED
from outbox.store.shards import EVERYTHING, Partition, Shards

_CHUNK = 2000
_MAX_ID_BYTES = 4 * 1024 * 1024
_CLOSED = {"status": among([Status.DONE, Status.FAILED]), "settleAt": ABSENT, "headOf": ABSENT}
_FINISHED = among([Status.DONE, Status.FAILED, Status.UNROUTED])
_EVER = datetime.min  # noqa: DTZ901
_TIME_TO_REOPEN = timedelta(minutes=1)
_LOOK_AGAIN_AFTER = timedelta(hours=1)


class Retention:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._events = collections.events
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts
        self._endpoints = collections.endpoints
        self._event_types = EventTypeCatalog(collections)
        self._checked_through = ""

    def keep(self, event_ids: Sequence[Any], now: datetime) -> set[str]:
        """Keep these events while their deliveries are opened. Returns the stored identities."""
        if not event_ids:
            return set()
        finished = {"_id": among(event_ids), "retainFrom": PRESENT}
        renewal = {"$set": {"retainFrom": now + _TIME_TO_REOPEN}}
        self._shards.update(self._events, finished, renewal)
        return self._stored(event_ids)

    def remove_events(
        self,
        cutoff: datetime,
        now: datetime,
        limit: int,
        partition: Partition = EVERYTHING,
        *,
        dead_letters: bool = False,
    ) -> bool:
        """Remove a batch of the events that finished before `cutoff`, and say if there are more."""
        old = {DEAD_LETTER: ANNOUNCED if dead_letters else None, "retainFrom": {"$lte": cutoff}}
        fields = ["outbox", "exchange", "routingKey"]
        found = self._events.find(old | partition.events, fields, limit=limit, hint="retained")
        events = next(_fitting_a_query(found), [])
        if self._remove_whole(self._without_awaited(events), old) < len(events):
            # Those that must stay go to the back, so that they cannot hold up the rest.
            kept = {"_id": among(event["_id"] for event in events)} | old
            later = {"$set": {"retainFrom": min(now, cutoff + _LOOK_AGAIN_AFTER)}}
            self._shards.update(self._events, kept, later)
        return len(events) == limit

    def discard(self, events: Sequence[Document], now: datetime) -> int:
        """Remove those that are FAILED, unless `keep` has just been called. Returns how many."""
        not_kept = {"$not": {"$gt": now + _TIME_TO_REOPEN / 2}}
        condition = {"status": Status.FAILED, "retainFrom": not_kept}
        return sum(self._remove_whole(some, condition) for some in _fitting_a_query(events))

    def failed_endpoints(self, events: Sequence[Document]) -> list[tuple[Document, set[str]]]:
        """Each event, with the ids of the endpoints at which it has failed."""
        failed = of_events(filter(None, map(identity_of, events))) | {"status": Status.FAILED}
        by_event: dict[str | None, set[str]] = defaultdict(set)
        for row in self._deliveries.find(failed, ["endpoint"], hint=BY_ID):
            by_event[row["_id"][:IDENTITY_LENGTH]].add(row["endpoint"])
        return [(event, by_event[identity_of(event)]) for event in events]

    def _remove_whole(self, events: Sequence[Document], condition: Document) -> int:
        """Remove those that meet `condition` and have no open delivery, and return how many."""
        if not events:
            return 0
        names = [identity_of(event) for event in events]
        is_open = of_events(filter(None, names)) | {"$nor": [_CLOSED]}
        found = self._deliveries.find(is_open, {"_id": 1}, hint=BY_ID)
        busy = {row["_id"][:IDENTITY_LENGTH] for row in found}
        ids = [event["_id"] for event, name in zip(events, names, strict=True) if name not in busy]
        query = {"_id": among(ids), "status": _FINISHED} | condition
        removed = self._shards.delete(self._events, query)
        gone = set(filter(None, names)) - busy - self._stored(ids)
        while gone and self._remove(of_events(gone), _CHUNK) == _CHUNK:
            pass
        return removed

    def remove_without_event(self, cutoff: datetime, limit: int) -> int:
        """Check the next old deliveries, and remove those whose event is gone.

        A user may have deleted it, or a removal may have stopped half way. Nothing marks such a
        delivery. But its id starts with a time, so the old ones can be walked.
        """
        old = {"_id": {"$gt": self._checked_through, "$lt": time_prefix(cutoff)}}
        rows = list(self._deliveries.find(old, ["event"], limit=limit, hint=BY_ID).sort("_id"))
        self._checked_through = rows[-1]["_id"] if len(rows) == limit else ""
        kept = self._stored([row.get("event") for row in rows]) if rows else set()
        ids = [row["_id"] for row in rows if row["_id"][:IDENTITY_LENGTH] not in kept]
        query = {"_id": among(ids), "finishedAt": {"$lte": cutoff}}
        return self._remove(query, limit) if ids else 0

    def unannounced(self, limit: int) -> list[Document]:
        """The dead letters that failed before routing, and whose notice is yet to be published."""
        fields = ["outbox", "eventId", "tenant", "exchange", "lastError"]
        query = {DEAD_LETTER: UNANNOUNCED, "retainFrom": PRESENT}
        found = self._events.find(query, fields, limit=limit, hint="retained")
        return next(_fitting_a_query(found), [])

    def count_dead_letters(self, cap: int) -> int:
        query = {DEAD_LETTER: among([ANNOUNCED, UNANNOUNCED]), "retainFrom": {"$gte": _EVER}}
        return self._events.count_documents(query, limit=cap, hint="retained")

    def mark_announced(self, events: Sequence[Document]) -> None:
        if events:
            query = {"_id": among(event["_id"] for event in events), DEAD_LETTER: UNANNOUNCED}
            self._shards.update(self._events, query, {"$set": {DEAD_LETTER: ANNOUNCED}})

    def _without_awaited(self, events: list[Document]) -> list[Document]:
        """Leave out the events that a running backfill has yet to reach."""
        tenants = {event["outbox"]["tenant"] for event in events if identity_of(event)}
        running = {"backfill.running": PRESENT, "tenant": among([*tenants, EVERY_TENANT])}
        found = self._endpoints.find(running, ["tenant", "backfill"], hint="backfilling")
        backfills = [(row["tenant"], row["backfill"]) for row in found] if tenants else []
        catalogued = cache(self._event_types.keys)

        def is_awaited(event: Document) -> bool:
            ours = event["outbox"]
            return event.get("exchange") != TASKS_EXCHANGE and any(
                tenant in (ours["tenant"], EVERY_TENANT)
                and state["reached"] <= ours["receivedAt"] < state["until"]
                # A customer can stall a backfill, which must not keep internal events.
                and ("byPortal" not in state or str(event.get("routingKey")) in catalogued())
                for tenant, state in backfills
            )

        return [event for event in events if not (identity_of(event) and is_awaited(event))]

    def _stored(self, event_ids: Sequence[Any]) -> set[str]:
        found = self._events.find({"_id": among(event_ids)}, ["outbox"], hint=BY_ID)
        return set(filter(None, map(identity_of, found)))

    def _remove(self, query: Document, limit: int) -> int:
        found = self._deliveries.find(query | _CLOSED, {"attempts": 1}, limit=limit)
        rows = list(found.hint(BY_ID))
        attempts = [id_ for row in rows for id_ in attempt_ids(row["_id"], row["attempts"])]
        for start in range(0, len(attempts), _CHUNK):
            self._shards.delete(self._attempts, {"_id": among(attempts[start : start + _CHUNK])})
        if rows:
            closed = {"_id": among(row["_id"] for row in rows)} | _CLOSED
            self._shards.delete(self._deliveries, closed)
        return len(rows)


def _fitting_a_query(events: Iterable[Document]) -> Iterator[list[Document]]:
    """An event may have failed for its huge `_id`, and a query has room for few of those."""
    some: list[Document] = []
    size = 0
    for event in events:
        size += (own_size := len(id_bytes(event["_id"])))
        if some and size > _MAX_ID_BYTES:
            yield some
            some, size = [], own_size
        some.append(event)
    yield some


def identity_of(event: Document) -> str | None:
    """An event that was never claimed has none, and its producer may use the field `outbox`."""
    ours = event.get("outbox")
    if isinstance(ours, dict) and "receivedAt" in ours and isinstance(ours.get("origin"), str):
        return identity(ours["origin"], event["_id"])
    return None
