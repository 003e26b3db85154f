"""Claiming events, and sorting out those that may not be routed: malformed, or out of turn."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pymongo.errors import DuplicateKeyError

from outbox.errors import InvalidEvent
from outbox.model.delivery import can_address, id_bytes, identity
from outbox.model.event import parse_event
from outbox.model.names import Status
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.deliveries.rows import Routable
from outbox.store.events.candidates import Candidate, Skip
from outbox.store.events.claiming import EventClaimer
from outbox.store.events.states import DUPLICATE, EventClaim
from outbox.store.shards import EventRef

_ORDER_QUERIES = 3
_MAX_EXTRA_BYTES = 16 * 1024 * 1024


class Taken(NamedTuple):
    events: list[Routable]  # Those with one ordering key are in its order.
    out_of_turn: list[Routable]  # These were claimed, but an earlier event of their key was not.
    by_identity: dict[str, Candidate]
    rejected: int
    more: bool


class Intake:
    """Each poller has its own. All that it remembers may be lost."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._claimer = EventClaimer(store.events, store.event_queries, store.event_locks)
        # Each (tenant, ordering key) waits for a claimed or stuck event, until a monotonic time.
        self.blocked: dict[tuple[str, str], float] = {}

    def to_skip(self) -> Skip:
        now = time.monotonic()
        self.blocked = {key: at for key, at in list(self.blocked.items()) if at > now}
        return Skip(self._claimer.set_aside(), list(self.blocked))

    def block(self, tenant: str, ordering_key: str | None) -> None:
        if ordering_key is not None:
            self.blocked[tenant, ordering_key] = time.monotonic() + self._settings.poll_interval

    def take(self, claim: EventClaim, wanted: Sequence[Candidate]) -> Taken:
        store, skipped = self._store, self.to_skip()
        candidates = self._in_turn(claim, wanted)
        found: dict[bytes, Routable] = {}
        malformed: dict[str, list[EventRef]] = defaultdict(list)
        claimed = self._claimer.claim(claim, candidates)
        for document in claimed.documents:
            try:
                found[id_bytes(document["_id"])] = self.read(document, claim)
            except InvalidEvent as error:
                ref = Candidate.of(document | {"size": 0}).ref
                malformed[storable(str(error))].append(ref)
                if ref.tenant and not document["outbox"]["tenant"]:
                    store.events.correct_key_if_claimed(ref._replace(event_id=""), claim.token)
        refs = {event.identity: event.ref for event in found.values()}
        for name in store.event_queries.later_duplicates(refs):
            malformed[DUPLICATE].append(found.pop(id_bytes(refs[name].document_id)).ref)
        for problem, some in malformed.items():
            rejected = store.events.end_if_claimed(some, claim, Status.FAILED, problem)
            store.stats.count("events", rejected, outcome="malformed")
        events, out_of_turn, by_identity, stopped = [], [], {}, set()
        for candidate in candidates:
            if (event := found.pop(candidate.name, None)) is None:
                stopped.add(candidate.line)
            elif candidate.line and candidate.line in stopped:
                out_of_turn.append(event)
            else:
                events.append(event)
                by_identity[event.identity] = candidate
        rejected = sum(map(len, malformed.values())) + claimed.rejected
        # A search is only worth repeating if it can give another answer.
        has_news = bool(refs or rejected) or self.to_skip() != skipped
        is_whole = {one.name for one in wanted} <= {one.name for one in by_identity.values()}
        return Taken(events, out_of_turn, by_identity, rejected, has_news and not is_whole)

    def _in_turn(self, claim: EventClaim, wanted: Sequence[Candidate]) -> list[Candidate]:
        """Replace the events of each ordering key by as many of its oldest unrouted ones.

        They may have another routing key, or be claimed by a poller that died. Then the key waits.
        """
        counts = Counter(one.line for one in wanted if one.line)
        room = sum(one.size for one in wanted if one.line) + _MAX_EXTRA_BYTES
        oldest: dict[tuple[str, str], list[Candidate]] = defaultdict(list)
        stopped = set()
        for _ in range(_ORDER_QUERIES):  # A few long keys may fill the answer to one query.
            if not (lines := counts.keys() - oldest.keys()):
                break
            rows = self._store.event_queries.unrouted_in_order(
                lines, sum(counts[line] for line in lines)
            )
            for row in rows:
                if not can_address(row["_id"]):
                    continue
                line = (event := Candidate.of(row)).line
                if line is None or line not in lines or line in stopped:
                    continue
                is_taken = (
                    row.get("status") == Status.CLAIMED and row.get("claimToken") != claim.token
                )
                if is_taken or self._claimer.is_stuck(row["_id"]):
                    self.block(*line)
                elif len(oldest[line]) < counts[line] and (room := room - event.size) >= 0:
                    oldest[line].append(event)
                    continue
                stopped.add(line)
                oldest.setdefault(line, [])
        next_of = {line: iter(events) for line, events in oldest.items()}
        found = (next(next_of.get(one.line, iter(())), None) if one.line else one for one in wanted)
        return list(filter(None, found))

    def read(self, document: Document, claim: EventClaim) -> Routable:
        event = parse_event(document, max_payload=self._settings.max_payload)
        ours, key = document["outbox"], (event.tenant, event.event_id)
        if (ours["tenant"], ours.get("eventId")) != key:
            try:
                self._store.events.correct_key_if_claimed(
                    EventRef(document["_id"], *key), claim.token
                )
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
