"""Claiming a batch of pending events."""

import logging
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pymongo.errors import DuplicateKeyError, OperationFailure, PyMongoError, WriteError

from outbox.model.event import event_ref
from outbox.store.collections import Document
from outbox.store.events.obstacles import STOPPED, SetAside, can_address, too_large
from outbox.store.events.queries import EventQueries
from outbox.store.events.states import DUPLICATE, EventClaim, EventStates

log = logging.getLogger(__name__)

_ALONE_FOR = 2.0


class Claimed(NamedTuple):
    ids: list[Any]  # These were tried, in order.
    documents: Iterable[Document]  # These are ours. They stream, since bodies can be large.
    more: bool  # More events may be waiting.


class EventClaimer:
    def __init__(self, states: EventStates, queries: EventQueries) -> None:
        self._states = states
        self._queries = queries
        self._aside = SetAside(queries)

    def claim(self, claim: EventClaim, limit: int, skip_keys: Collection[Any] = ()) -> Claimed:
        """Try to claim the oldest pending events."""
        ids, more = self._candidates(claim, limit, skip_keys)
        if not ids:
            return Claimed([], (), more)
        suspects = self._aside.suspects()
        alone = [id_ for id_ in ids if id_ in suspects]
        lone = len(ids) == 1 and not alone  # The system is quiet, so each round trip is latency.
        # findAndModify does not tell a document's fault from the server's. The next write does.
        stopped = (*STOPPED, OperationFailure) if lone else STOPPED
        try:
            if lone:
                return Claimed(ids, self._states.claim_and_read_if_pending(ids[0], claim), more)
            self._states.claim_if_pending([id_ for id_ in ids if id_ not in suspects], claim)
        except stopped:
            alone = ids  # A duplicate, or a document that cannot be written, stopped the write.
        except PyMongoError:
            # The write may have got some way. Unread, those claims would wait for recovery.
            if not any(self._queries.claimed(ids, claim.token)):
                raise
            alone, more = [], True
        more |= not self._claim_each(alone, claim)
        return Claimed(ids, self._queries.claimed(ids, claim.token), more)

    def is_stuck(self, document_id: Any) -> bool:
        """Whether the next claim will pass over this event though it is pending."""
        return document_id in self._aside.current() or not can_address(document_id)

    def _candidates(
        self, claim: EventClaim, limit: int, skip_keys: Collection[Any]
    ) -> tuple[list[Any], bool]:
        ids: list[Any] = []
        keys = set()
        for document in self._queries.pending(limit, self._aside.current(), skip_keys):
            key = event_ref(document)
            # A bulk write has no order. Of two equal events the later waits, and then loses.
            if key is not None and key in keys:
                return ids, True
            if not can_address(document["_id"]):
                continue
            if error := too_large(document, has_key=key is not None):
                self._fail_too_large(document["_id"], error, claim)
                return ids, True
            keys.add(key)
            ids.append(document["_id"])
        return ids, len(ids) == limit

    def _claim_each(self, ids: list[Any], claim: EventClaim) -> bool:
        """Returns False if it ran out of time."""
        give_up = time.monotonic() + _ALONE_FOR
        for document_id in ids:
            with self._aside.if_stopped(document_id):
                try:
                    self._states.claim_if_pending([document_id], claim)
                except DuplicateKeyError:
                    self._states.fail_if_pending(document_id, DUPLICATE, claim)
            if time.monotonic() > give_up:
                return False
        return True

    def _fail_too_large(self, document_id: Any, error: str, claim: EventClaim) -> None:
        with self._aside.if_stopped(document_id):
            try:
                self._states.fail_if_pending(document_id, error, claim)
            except WriteError:  # There is no room even for the reason.
                log.warning("the event with _id %.100r is FAILED: %s", document_id, error)
                self._states.fail_if_pending(document_id, None, claim)
