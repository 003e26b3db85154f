"""The endpoints that a poller has read lately."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from outbox.model.endpoint import Endpoint
from outbox.store import Store

# An endpoint that got an event within this time is kept fresh, so the next event need not read it.
_WARM_FOR = 60.0
_MAX_WARM = 200
_MAX_CACHED = 100_000


class _Entry(NamedTuple):
    endpoint: Endpoint | None  # None if it is deleted.
    read_at: float


class EndpointCache:
    """A worker reads the endpoint again before it sends, so a pause holds at once regardless."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: dict[str, _Entry] = {}
        self._used_at: dict[str, float] = {}

    def get(self, ids: Iterable[str], max_age: float) -> dict[str, Endpoint | None]:
        now = time.monotonic()
        if len(self._entries) > _MAX_CACHED:
            self._entries = {}
        entries = {id_: self._entries.get(id_) for id_ in ids}
        fresh = {
            id_: entry.endpoint
            for id_, entry in entries.items()
            if entry and now - entry.read_at < max_age
        }
        stale = entries.keys() - fresh.keys()
        found = self._store.endpoints.load(stale, with_target=False)
        self._entries.update({id_: _Entry(found.get(id_), now) for id_ in stale})
        return fresh | {id_: found.get(id_) for id_ in stale}

    def tenants(self, ids: Iterable[str]) -> dict[str, str | None]:
        """An endpoint never changes its tenant, so an entry of any age will do."""
        found = self.get(ids, float("inf"))
        return {id_: endpoint.tenant if endpoint else None for id_, endpoint in found.items()}

    def note_used(self, ids: Iterable[str]) -> None:
        if len(self._used_at) < _MAX_WARM:
            self._used_at.update(dict.fromkeys(ids, time.monotonic()))

    def keep_warm(self) -> None:
        since = time.monotonic() - _WARM_FOR
        used = list(self._used_at.items())[:_MAX_WARM]
        self._used_at = {id_: at for id_, at in used if at > since}
        self.get(list(self._used_at), 0)
