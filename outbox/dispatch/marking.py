"""Ending the claims on events once their routing is done."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from outbox.dispatch.router import Route
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.store import Store
from outbox.store.deliveries.rows import Routable
from outbox.store.events.locks import EventRef
from outbox.store.events.states import EventClaim

_MAX_FILTERED_BY = 100


def end_claims(
    store: Store, claim: EventClaim, routes: Sequence[Route], left_out: Sequence[Routable]
) -> None:
    endings: dict[tuple[Status, tuple[str, ...]], list[Routable]] = defaultdict(list)
    for event, endpoint_ids, filtered_by in routes:
        status = Status.ROUTED if endpoint_ids else Status.UNROUTED
        endings[status, filtered_by[:_MAX_FILTERED_BY]].append(event)
    if left_out:
        endings[Status.PENDING, ()] = list(left_out)
    for (status, filtered_by), events in endings.items():
        # One that a transaction has locked since its claim stays claimed, and recovery resets it.
        ended, _ = store.event_locks.write_around(
            [_ref(event) for event in events],
            partial(
                store.events.end_if_claimed, claim=claim, status=status, filtered_by=filtered_by
            ),
        )
        if status is Status.ROUTED:  # A worker may have finished some of them already.
            store.stats.count("events", len(events), outcome="routed")
        elif filtered_by:
            store.stats.count("events", ended, outcome="filtered")
        elif status is Status.UNROUTED:
            # Nobody has to listen to the outbox's own events, so those must not raise an alert.
            own = sum(event.exchange == SYSTEM_EXCHANGE for event in events)
            store.stats.count("events", max(0, ended - own), outcome="unrouted")


class _Unmarked(NamedTuple):
    routed_at: float
    token: str
    event: EventRef


class LateMarks:
    """Routed events that stay CLAIMED for a moment, since a worker is about to finish them.

    The worker takes such an event straight to DONE, which saves the write that marks it ROUTED.
    If the poller dies meanwhile, recovery has the unfinished ones routed again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unmarked: list[_Unmarked] = []

    def add(self, claim: EventClaim, events: Sequence[Routable]) -> None:
        now = time.monotonic()
        self._unmarked += (_Unmarked(now, claim.token, _ref(event)) for event in events)
        self._store.stats.count("events", len(events), outcome="routed")

    def write(self, after: float) -> float:
        """Mark those that have waited `after` seconds. Returns the seconds until more have."""
        now, unmarked = time.monotonic(), self._unmarked
        if unmarked and unmarked[0].routed_at + after <= now:
            # Those that are nearly due share the write.
            due = list(takewhile(lambda one: one.routed_at + after / 2 <= now, unmarked))
            tokens = {one.token for one in due}
            _, held = self._store.event_locks.write_around(
                [one.event for one in due],
                lambda ids: self._store.events.mark_routed_if_claimed(ids, tokens),
            )
            again = [one._replace(routed_at=now) for one in due if one.event in held]
            self._unmarked = unmarked = unmarked[len(due) :] + again
        return unmarked[0].routed_at + after - time.monotonic() if unmarked else math.inf


def _ref(event: Routable) -> EventRef:
    return EventRef(event.document_id, event.tenant, event.event_id)
