"""Choosing the pending events for one routing pass, so that no tenant waits behind another.

Each pass takes the events of every tenant that has few, and one batch from the next tenant that has
a backlog. While no batch comes back full, that is one query.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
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
# The search steps over a tenant of another partition for this long, once it has filled a batch.
_FOREIGN_FOR = 60.0
_MAX_SEARCHES = 10
# A tenant with more than this share of a full batch has a backlog.
_FEW_SHARE = 10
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
        # These tenants get no turn until their function returns True.
        self.resting: dict[str, Callable[[], bool]] = {}
        # These stored tenants filled a batch, so the search for the others steps over them.
        self._served: set[Any] = set()
        self._foreign: dict[Any, float] = {}

    def choose(self, store: Store, skip: Skip, batch: int) -> tuple[list[Candidate], bool]:
        """Return the candidates, and whether another pass could find more at once."""
        for tenant in [tenant for tenant, is_over in self.resting.items() if is_over()]:
            del self.resting[tenant]
            self.shorten(tenant, 1)
        tenant = next(iter(self.backlog), "")
        turn = min(self.backlog.get(tenant, 0), batch)
        limit = _room_beside_backlog(batch) if tenant else batch
        searched, oldest = store.overlap(
            lambda: self._search_others(store, skip, limit, batch),
            (lambda: store.event_queries.pending_of(tenant, skip, turn)) if tenant else None,
        )
        others, of_new_backlogs = searched
        own = [one for one in others if self._partition.owns(one.tenant)]
        chosen = self.within_bytes([*own, *of_new_backlogs][:limit])
        if oldest is not None:
            taken = oldest[: batch - len(chosen)]
            del self.backlog[tenant]
            is_stuck = not any(can_address(one.document_id) for one in oldest)
            if (len(oldest) == turn or len(taken) < len(oldest)) and not is_stuck:
                self.backlog[tenant] = min(2 * turn, batch)
            chosen += self.within_bytes(taken)
        if len(others) == limit:
            return chosen, self._step_over(others, batch)
        # Only a search that reached the end forgets, or it might never get past them all.
        now = time.monotonic()
        self._foreign = {stored: at for stored, at in self._foreign.items() if at > now}
        was_served, self._served = bool(self._served), set()
        return chosen, bool(self.backlog) or (was_served and bool(chosen))

    def rest(self, tenant: str, is_over: Callable[[], bool]) -> None:
        self.backlog.pop(tenant, None)
        self.resting[tenant] = is_over

    def _search_others(
        self, store: Store, skip: Skip, limit: int, batch: int
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Search past this partition's backlogs, past new ones, and past the other partitions.

        Returns what the last search found, and the events that were seen of the new backlogs.
        """
        of_new_backlogs: list[Candidate] = []
        for searches_left in reversed(range(_MAX_SEARCHES)):
            own = chain(*map(tenant_spellings, [*self.backlog, *self.resting]))
            passed = [*own, *self._served, *self._foreign]
            found = store.event_queries.pending_except(passed, skip, limit)
            if len(found) < limit or not searches_left:
                break
            counts = Counter(one.tenant for one in found if self._partition.owns(one.tenant))
            busy = [name for name, count in counts.items() if name and count > limit // _FEW_SHARE]
            self.backlog |= dict.fromkeys(busy, batch)
            if not self._step_over_foreign(found) and not busy:
                break
            of_new_backlogs += [one for one in found if one.tenant in busy]
        # A stored tenant that no query can name was found again, and must not be taken twice.
        again = {one.tenant for one in found}
        return found, [one for one in of_new_backlogs if one.tenant not in again]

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
        self._step_over_foreign(full_batch)
        self._served |= _stored_tenants(
            one for one in full_batch if self._partition.owns(one.tenant)
        )
        last = full_batch[-1]
        if last.tenant and self._partition.owns(last.tenant):
            self.backlog.setdefault(last.tenant, batch)
        return any(can_address(one.document_id) for one in full_batch)

    def _step_over_foreign(self, full_batch: list[Candidate]) -> bool:
        """Returns whether the batch named any tenant of another partition."""
        foreign = _stored_tenants(one for one in full_batch if not self._partition.owns(one.tenant))
        self._foreign |= dict.fromkeys(foreign, time.monotonic() + _FOREIGN_FOR)
        return bool(foreign)


def are_quiet(events: int, batch: int) -> bool:
    """Whether the tenants that had this many events beside a backlog's turn are quiet ones.

    Tenants that fill their part of the batch are not, and they gain from a large batch.
    """
    return 0 < events < _room_beside_backlog(batch)


def _room_beside_backlog(batch: int) -> int:
    return max(1, batch // 2)


def _stored_tenants(candidates: Iterable[Candidate]) -> set[Any]:
    """The stored values of `tenant` that a query can step over."""
    stored = {one.stored_tenant for one in candidates if _is_scalar(one.stored_tenant)}
    return set(filter(can_address, stored))


def _is_scalar(value: Any) -> bool:
    """BSON's JavaScript type is read as a subclass of `str` that no set can hold."""
    return isinstance(value, _SCALARS) and isinstance(value, Hashable)
