"""Whether this worker can do its job, and whether it should leave deliveries to the others."""

import logging
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from outbox.handlers import handler_key
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.tasks import TASKS_HANDLER
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow

log = logging.getLogger(__name__)

_PEERS_CACHE_SECONDS = 1.0


class _Missing(NamedTuple):
    """A handler or a key that an endpoint needs and this worker does not have."""

    handler: str | None = None
    key_id: str | None = None

    def is_met_by(self, worker: WorkerRow) -> bool:
        if self.handler:
            return self.handler in worker.handlers
        return worker.key_ids is None or self.key_id in worker.key_ids

    def __str__(self) -> str:
        if self.handler:
            return (
                f"it lacks the handler {self.handler}: give every worker the same OUTBOX_HANDLERS"
            )
        return "it cannot open an endpoint's secrets: give every worker the same OUTBOX_SECRET_KEY"


class Readiness:
    """A worker learns what it lacks from the deliveries that reach it. Threads may share this."""

    def __init__(
        self, store: Store, settings: Settings, name: str, handlers: Collection[str]
    ) -> None:
        self._store = store
        self._name = name
        self._handlers = frozenset(handlers)
        self._box = SecretBox.from_settings(settings)
        self.key_ids = frozenset(self._box.key_ids)
        self._lock = threading.Lock()
        self._missing: dict[_Missing, str] = {}  # Each has the id of an endpoint that needs it.
        self._peers: list[WorkerRow] = []
        self._peers_until = 0.0
        # Another worker can do all that this one can and more, so this one takes no deliveries.
        self.stands_aside = False

    @property
    def problem(self) -> str | None:
        return next(map(str, list(self._missing)), None)

    def leaves_to_others(self, endpoint: Endpoint) -> bool:
        """Whether this worker cannot deliver to the endpoint, and another can."""
        if (lack := self._missing_for(endpoint)) is None:
            return False
        with self._lock:
            if lack.handler == TASKS_HANDLER:  # Only the workers of the user's own app have it.
                self._compare_with_peers()
                return any(map(lack.is_met_by, self._peers))
            if lack not in self._missing:
                fields = {"endpoint": endpoint.name, "tenant": endpoint.tenant}
                log.warning("this worker cannot make a delivery, since %s", lack, extra=fields)
            self._missing[lack] = endpoint.id
            self._compare_with_peers()
            return any(map(lack.is_met_by, self._peers))

    def review(self) -> None:
        """Forget what no endpoint needs any more, and come back if the abler workers have gone."""
        if not self._missing:
            return
        with self._lock:
            endpoints = self._store.endpoints.load(set(self._missing.values())).values()
            self._missing = {lack: one.id for one in endpoints if (lack := self._missing_for(one))}
            self._compare_with_peers()

    def _missing_for(self, endpoint: Endpoint) -> _Missing | None:
        if endpoint.kind == Kind.HANDLER:
            key = handler_key(endpoint.tenant, endpoint.name)
            return None if key in self._handlers else _Missing(handler=key)
        if endpoint.sealed and not self._box.can_open(endpoint.sealed):
            return _Missing(key_id=self._box.key_id_of(endpoint.sealed))
        return None

    def _compare_with_peers(self) -> None:
        if time.monotonic() >= self._peers_until:
            workers = self._store.workers.alive(self._store.clock.now())
            self._peers = [row for row in workers if row.name != self._name and row.slots]
            self._peers_until = time.monotonic() + _PEERS_CACHE_SECONDS
        # A peer with a problem of its own does not count, so two never wait for each other.
        stands_aside = bool(self._missing) and any(
            not peer.problem
            and peer.handlers >= self._handlers
            and all(lack.is_met_by(peer) for lack in self._missing)
            for peer in self._peers
        )
        if stands_aside and not self.stands_aside:
            log.warning("leaving all deliveries to the other workers, since %s", self.problem)
        elif self.stands_aside and not stands_aside:
            log.info("taking deliveries again")
        self.stands_aside = stands_aside
