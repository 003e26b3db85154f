"""Claiming events, and sorting out those that may not be routed: malformed, or out of turn."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pymongo.errors import DuplicateKeyError

from outbox.errors import InvalidEvent
from outbox.model.delivery import id_bytes, identity
from outbox.model.event import ordering_key_of, parse_event
from outbox.model.names import Status
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.deliveries.rows import Routable
from outbox.store.events.candidates import Candidate, can_address, tenant_of
from outbox.store.events.claiming import EventClaimer
from outbox.store.events.queries import Skip
from outbox.store.events.states import DUPLICATE, EventClaim


class Intake:
    """Each poller has its own. All that it remembers may be lost."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._claimer = EventClaimer(store.events, store.event_queries, store.event_locks)
        # Each (tenant, ordering key) waits for a claimed or stuck event, until a monotonic time.
        self.blocked: dict[tuple[str, str], float] = {}

    def to_skip(self) -> Skip:
        self.blocked = {key: at for key, at in self.blocked.items() if at > time.monotonic()}
        return Skip(self._claimer.set_aside(), list(self.blocked))

    def take(
        self, settings: Settings, claim: EventClaim, candidates: Sequence[Candidate]
    ) -> tuple[list[Routable], int]:
        """Return the events that can be routed, in order, and how many failed as malformed."""
        store = self._store
        found: dict[bytes, Routable] = {}
        malformed: dict[str, list[Any]] = defaultdict(list)
        for document in self._claimer.claim(claim, candidates):
            try:
                found[id_bytes(document["_id"])] = self._read(settings, document, claim)
            except InvalidEvent as error:
                malformed[storable(str(error))].append(document["_id"])
        for problem, ids in malformed.items():
            rejected = store.events.end_if_claimed(ids, claim, Status.FAILED, problem)
            store.stats.count("events", rejected, outcome="malformed")
        order = (id_bytes(one.document_id) for one in candidates if can_address(one.document_id))
        routable = [found[key] for key in order if key in found]
        return routable, sum(map(len, malformed.values()))

    def in_turn(
        self, settings: Settings, claim: EventClaim, events: list[Routable], busy: Collection[str]
    ) -> list[Routable]:
        """Leave out each event that an earlier, unrouted one with its ordering key must go before.

        That one may be claimed by a poller that died, or have been committed during our search.
        Each `busy` tenant gets a query of its own, so that no query reads through its backlog.
        """
        groups: dict[str | None, dict[bytes, Routable]] = defaultdict(dict)
        for event in events:
            if event.ordering_key is not None:
                group = event.tenant if event.tenant in busy else None
                groups[group][id_bytes(event.document_id)] = event
        cleared = [event for event in events if event.ordering_key is None]
        for group_events in groups.values():
            cleared += self._first_of_their_keys(settings, claim, group_events)
        return cleared

    def _first_of_their_keys(
        self, settings: Settings, claim: EventClaim, events: dict[bytes, Routable]
    ) -> list[Routable]:
        keys = {(event.tenant, event.ordering_key or "") for event in events.values()}
        cleared: list[Routable] = []
        stopped = set()
        for row in self._store.event_queries.unrouted_in_order(keys, len(events)):
            key = (tenant_of(row) or "", ordering_key_of(row) or "")
            if row.get("claimToken") != claim.token:
                stopped.add(key)
                if row.get("status") == Status.CLAIMED or self._claimer.is_stuck(row["_id"]):
                    self.blocked[key] = time.monotonic() + settings.poll_interval
            elif key not in stopped and (event := events.get(id_bytes(row["_id"]))):
                cleared.append(event)
        return cleared

    def _read(self, settings: Settings, document: Document, claim: EventClaim) -> Routable:
        event = parse_event(document, max_payload=settings.max_payload)
        ours, key = document["outbox"], (event.tenant, event.event_id)
        if (ours["tenant"], ours.get("eventId")) != key:
            try:
                self._store.events.correct_key_if_claimed(document["_id"], claim.token, *key)
            except DuplicateKeyError:
                raise InvalidEvent(DUPLICATE) from None
        return Routable(
            document["_id"],
            identity(ours["origin"], document["_id"]),
            document.get("seq"),
            ours["revision"] == 1,
            event.event_id,
            event.tenant,
            event.exchange,
            event.routing_key,
            event.ordering_key,
            event.not_before,
            event.expires_at,
            event.body,
            "reopenedAt" in ours,
            event.by_tenant,
        )
