"""Choosing the pending events for one routing pass, so that no tenant waits behind another.

Each pass takes the events of every tenant that has few, and one batch from the next tenant that has
a backlog. While no batch comes back full, that is one query.
"""

import time
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from bson import ObjectId

from outbox.model.fields import tenant_spellings
from outbox.model.names import partition_of
from outbox.store import Store
from outbox.store.events.candidates import Candidate, can_address
from outbox.store.events.queries import Skip

# One tenant's turn reads about this many bytes of events, and at least one event.
TURN_BYTES = 4 * 1024 * 1024
# The tenants without a backlog share this many in one pass.
SHARED_BYTES = 4 * TURN_BYTES
_FOREIGN_FOR = 5.0
_SCALARS = (str, int, float, bytes, ObjectId, type(None))


class Partition(NamedTuple):
    """The share of the tenants that one poller serves."""

    slot: int = 0
    of: int = 1

    def owns(self, tenant: str | None) -> bool:
        """Any poller may take an event whose tenant is malformed, since that only fails it."""
        return tenant is None or partition_of(tenant, self.of) == self.slot


class TenantTurns:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        # The tenants with a backlog, next first, and how many events each one's turn takes.
        self.backlog: dict[str, int] = {}
        # These stored tenants filled a batch, so the search for the others steps over them.
        self._served: set[Any] = set()
        self._foreign: dict[Any, float] = {}

    def choose(self, store: Store, skip: Skip, batch: int) -> tuple[list[Candidate], bool]:
        """Return the candidates, and whether another pass could find more at once."""
        now = time.monotonic()
        self._foreign = {tenant: at for tenant, at in self._foreign.items() if at > now}
        passed = [*chain(*map(tenant_spellings, self.backlog)), *self._served, *self._foreign]
        tenant = next(iter(self.backlog), "")
        turn = min(self.backlog.get(tenant, 0), batch)
        limit = max(1, batch // 2) if tenant else batch
        others, oldest = store.overlap(
            lambda: store.event_queries.pending_except(passed, skip, limit),
            (lambda: store.event_queries.pending_of(tenant, skip, turn)) if tenant else None,
        )
        chosen = self.within_bytes(one for one in others if self._partition.owns(one.tenant))
        if oldest is not None:
            taken = oldest[: batch - len(chosen)]
            del self.backlog[tenant]
            is_stuck = not any(can_address(one.document_id) for one in oldest)
            if (len(oldest) == turn or len(taken) < len(oldest)) and not is_stuck:
                self.backlog[tenant] = min(2 * turn, batch)
            chosen += self.within_bytes(taken)
        if len(others) == limit:
            return chosen, self._step_over(others, batch)
        was_served, self._served = bool(self._served), set()
        return chosen, bool(self.backlog) or (was_served and bool(chosen))

    def within_bytes(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        taken: list[Candidate] = []
        sizes: Counter[str | None] = Counter()
        counts: Counter[str | None] = Counter()
        total = 0
        for candidate in candidates:
            if sizes[candidate.tenant] < TURN_BYTES and total < SHARED_BYTES:
                total += candidate.size
                sizes[candidate.tenant] += candidate.size
                counts[candidate.tenant] += 1
                taken.append(candidate)
            elif candidate.tenant:
                self.shorten(candidate.tenant, counts[candidate.tenant])
        return taken

    def shorten(self, tenant: str, events: int) -> None:
        """Note that only this many of the tenant's events fitted into its turn."""
        self.backlog[tenant] = max(1, events)

    def _step_over(self, full_batch: list[Candidate], batch: int) -> bool:
        """Let the next search get past these tenants. False if it would find the same again."""
        for candidate in {_hashable(one.stored_tenant): one for one in full_batch}.values():
            stored = candidate.stored_tenant
            if not isinstance(stored, _SCALARS) or not can_address(stored):
                continue
            if self._partition.owns(candidate.tenant):
                self._served.add(stored)
            else:
                self._foreign[stored] = time.monotonic() + _FOREIGN_FOR
        last = full_batch[-1]
        if last.tenant and self._partition.owns(last.tenant):
            self.backlog.setdefault(last.tenant, batch)
        return any(can_address(one.document_id) for one in full_batch)


def _hashable(value: Any) -> Any:
    return value if isinstance(value, _SCALARS) else id(value)
