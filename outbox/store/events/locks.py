"""Writing to events without waiting for those that a user's open transaction holds.

MongoDB makes a plain write wait for such a document, for up to a minute. So a write gets only a
short time. If it runs out, probes find the held documents, and the write is repeated without them.
An event whose write MongoDB refuses, as a user's collection validator may, is left out likewise.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import pymongo
from pymongo import UpdateMany
from pymongo.errors import BulkWriteError, OperationFailure, PyMongoError, WriteError

from outbox.model.delivery import id_bytes
from outbox.store.collections import BY_ID, Collections
from outbox.store.shards import EventRef, Shards

log = logging.getLogger(__name__)
T = TypeVar("T")

_PATIENCE_SECONDS = 0.4
_SECONDS_FOR_EACH_EVENT = 0.001
# For this long after a lock was found, probes come first, and no write waits even once.
_PROBE_FIRST_SECONDS = 15.0
# For as long after a write was merely slow, writes get more time, since probes only add load.
_SLOW_FACTOR = 4
# With more held events than this in one write, all of that tenant's events in it wait.
_MAX_NAMED = 8
_LOG_EVERY_SECONDS = 60.0
_RETRY_REFUSED_AFTER_SECONDS = 10.0
_WRITE_CONFLICT = 112
# mongos reports these for single writes, while a shard fails over or the balancer moves data.
_SHARD_TROUBLES = {6, 7, 50, 82, 89, 91, 133, 175, 189, 202, 262, 9001, 10107, 11600, 11602, 13388}


class EventLocks:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._collections = collections
        self._events = collections.events
        self._probe_first_until = self._slow_until = 0.0
        self._logged_at: dict[bytes, float] = {}
        self._refused_at: dict[bytes, float] = {}

    def write_skipping_locked(
        self, events: Sequence[EventRef], write: Callable[[Sequence[EventRef]], T]
    ) -> tuple[T, list[EventRef]]:
        """Call `write` with the events that can be written. Returns its result and the others.

        `write` may be called several times, so it must be safe to repeat.
        """
        since = time.monotonic() - _RETRY_REFUSED_AFTER_SECONDS
        refused: list[EventRef] = []
        while True:
            if self._refused_at:
                known = {id_: at for id_, at in self._refused_at.copy().items() if at > since}
                self._refused_at = known
                refused += [event for event in events if id_bytes(event.document_id) in known]
                events = [event for event in events if id_bytes(event.document_id) not in known]
            try:
                result, held = self._write_or_probe(events, write)
            except (WriteError, BulkWriteError) as error:
                self._find_refused(events, write, error)
            else:
                return result, held + refused

    def _find_refused(
        self,
        events: Sequence[EventRef],
        write: Callable[[Sequence[EventRef]], T],
        error: OperationFailure,
    ) -> None:
        """One document that is refused stops a write half way, so write the events in halves."""
        details = error.details or {}
        refusals = details.get("writeErrors", [details])
        is_passing = any(one.get("code") in _SHARD_TROUBLES for one in refusals)
        if error.timeout or is_passing or not refusals or not events:
            raise error
        if half := len(events) // 2:
            for some in (events[:half], events[half:]):
                try:
                    self._write_or_probe(some, write)
                except (WriteError, BulkWriteError) as narrower:
                    self._find_refused(some, write, narrower)
            return
        self._refused_at[id_bytes(events[0].document_id)] = time.monotonic()
        problem = f"MongoDB refuses to update it ({refusals[0].get('errmsg')!s:.200})"
        self._name(events[0], f"{problem}: check the collection's validator and unique indexes")

    def _write_or_probe(
        self, events: Sequence[EventRef], write: Callable[[Sequence[EventRef]], T]
    ) -> tuple[T, list[EventRef]]:
        if not events or self._collections.is_standalone:
            return write(events), []
        probes_first = time.monotonic() < self._probe_first_until
        if not probes_first:
            patience = _PATIENCE_SECONDS + _SECONDS_FOR_EACH_EVENT * len(events)
            if time.monotonic() < self._slow_until:
                patience *= _SLOW_FACTOR
            try:
                with pymongo.timeout(patience):
                    return write(events), []
            except PyMongoError as error:
                if not error.timeout:
                    raise
        by_tenant: dict[str, list[EventRef]] = defaultdict(list)
        for event in events:
            by_tenant[event.tenant].append(event)
        held = self._held_among_tenants(list(by_tenant.values()))
        if not held and not probes_first:
            self._slow_until = time.monotonic() + _PROBE_FIRST_SECONDS
        skipped = {id_bytes(event.document_id) for event in held}
        return write([one for one in events if id_bytes(one.document_id) not in skipped]), held

    def _held_among_tenants(self, groups: list[list[EventRef]]) -> list[EventRef]:
        if not self._conflicts([event for group in groups for event in group]):
            return []
        if half := len(groups) // 2:
            return self._held_among_tenants(groups[:half]) + self._held_among_tenants(groups[half:])
        held: list[EventRef] = []
        suspects = [groups[0]]
        while suspects and len(held) <= _MAX_NAMED:
            if half := len(some := suspects.pop()) // 2:
                suspects += filter(self._conflicts, (some[half:], some[:half]))
            elif self._conflicts(some):  # The first conflict may have been with another probe.
                held += some
        for event in held:
            self._probe_first_until = time.monotonic() + _PROBE_FIRST_SECONDS
            self._name(event, "an open transaction holds it: commit or abort that transaction")
        return held + [event for some in suspects for event in some]

    def _conflicts(self, events: Sequence[EventRef]) -> bool:
        """In a transaction, a write to a held document fails at once and does not wait."""
        queries = self._shards.event_writes(events)
        probes = [UpdateMany(one, {"$set": {"outboxProbe": True}}, hint=BY_ID) for one in queries]
        if not probes:
            return False
        # The server refuses this last write and aborts within the same command. So the probe
        # never commits, and holds no lock if this process freezes or dies.
        abort = UpdateMany(queries[0], {"$abort": {}})
        with self._events.database.client.start_session() as session:
            session.start_transaction()
            try:
                with suppress(BulkWriteError):
                    self._events.bulk_write([*probes, abort], session=session)
            except OperationFailure as error:
                if error.code != _WRITE_CONFLICT:
                    raise
                return True
        return False

    def _name(self, event: EventRef, problem: str) -> None:
        now, key = time.monotonic(), id_bytes(event.document_id)
        logged = self._logged_at.copy().items()  # Other threads may be adding to it.
        self._logged_at = {id_: at for id_, at in logged if at > now - _LOG_EVERY_SECONDS}
        if key not in self._logged_at:
            self._logged_at[key] = now
            log.warning(
                "the event with _id %.100r waits while the others go on, since %s",
                event.document_id,
                problem,
                extra={"eventId": event.event_id, "tenant": event.tenant},
            )
