"""Claiming a batch of pending events."""

import logging
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pymongo.errors import DuplicateKeyError, OperationFailure, WriteError

from outbox.model.notices import event_failed
from outbox.store.collections import Document
from outbox.store.events.candidates import Candidate
from outbox.store.events.locks import EventLocks
from outbox.store.events.queries import EventQueries
from outbox.store.events.states import DUPLICATE, EventClaim, EventStates
from outbox.store.shards import EventRef

log = logging.getLogger(__name__)

_SET_ASIDE_SECONDS = 1.0


class Claimed(NamedTuple):
    documents: Iterable[Document]  # These are ours now, also if an earlier try claimed them.
    rejected: int  # So many have failed as duplicates, or as too large.


class EventClaimer:
    """Each poller has its own. Its threads may lose each other's notes, which costs one try."""

    def __init__(self, states: EventStates, queries: EventQueries, locks: EventLocks) -> None:
        self._states = states
        self._queries = queries
        self._locks = locks
        self._aside: list[tuple[float, Any]] = []

    def claim(self, claim: EventClaim, candidates: Sequence[Candidate]) -> Claimed:
        rejected: list[EventRef] = []
        events = self._claimable(claim, candidates, rejected)
        if not events:
            return Claimed((), len(rejected))
        read, held = self._locks.write_skipping_locked(
            events, partial(self._write, claim, rejected)
        )
        for event in held:
            self._postpone(event.document_id)
        return Claimed(read or self._queries.claimed(events, claim.token), len(rejected))

    def _postpone(self, document_id: Any) -> None:
        self._aside.append((time.monotonic() + _SET_ASIDE_SECONDS, document_id))

    def set_aside(self) -> list[Any]:
        """The ids that the next search for candidates should step over."""
        self._aside = [entry for entry in self._aside if entry[0] > time.monotonic()]
        return [document_id for _, document_id in self._aside]

    def is_stuck(self, document_id: Any) -> bool:
        """Whether the next claim will pass over this event though it is pending."""
        return document_id in self.set_aside()

    def _claimable(
        self, claim: EventClaim, candidates: Sequence[Candidate], rejected: list[EventRef]
    ) -> list[EventRef]:
        events, keys, names = [], set(), set()
        for candidate in candidates:
            # A bulk write has no order. Of two equal events the later waits, and then loses.
            # Two shards may hold the same `_id`, and one claim would give both one identity.
            is_repeat = candidate.key in keys or candidate.name in names
            names.add(candidate.name)
            if is_repeat:
                continue
            event = candidate.ref
            if error := candidate.too_large():
                self._fail_too_large(event, error, claim)
                rejected.append(event)
                continue
            events.append(event)
            if candidate.key:
                keys.add(candidate.key)
        return events

    def _write(
        self, claim: EventClaim, rejected: list[EventRef], events: Sequence[EventRef]
    ) -> list[Document]:
        """Claim the events. A lone one is read in the same round trip, and returned."""
        if len(events) == 1:
            try:
                return self._states.claim_and_read_if_pending(events[0], claim)
            except OperationFailure as error:
                # findAndModify does not tell a document's fault from the server's. An update does.
                if error.timeout:
                    raise
        rejected += self._write_in_halves(claim, events)
        return []

    def _write_in_halves(self, claim: EventClaim, events: Sequence[EventRef]) -> list[EventRef]:
        """A duplicate stops a write half way. Returns the duplicates, which have failed."""
        try:
            self._states.claim_if_pending(events, claim)
        except DuplicateKeyError:
            if half := len(events) // 2:
                halves = events[:half], events[half:]
                return [one for some in halves for one in self._write_in_halves(claim, some)]
            self._states.fail_if_pending(events, DUPLICATE, claim)
            return list(events)
        return []

    def _fail_too_large(self, event: EventRef, error: str, claim: EventClaim) -> None:
        def fail(events: Sequence[EventRef]) -> None:
            try:
                self._states.fail_if_pending(events, error, claim)
            except WriteError as refusal:
                if refusal.timeout:
                    raise
                # The document has no room for the reason, nor for a mark, so the notice goes first.
                log.warning("the event with _id %.100r is FAILED: %s", event.document_id, error)
                fields = dict(zip(("_id", "tenant", "eventId"), event, strict=True))
                self._states.publish_notices([event_failed(fields, "", "malformed")], claim.now)
                self._states.fail_if_pending(events, None, claim)

        if self._locks.write_skipping_locked([event], fail)[1]:
            self._postpone(event.document_id)
