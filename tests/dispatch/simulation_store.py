"""What each of the scheduler's commands does to the stored work, for `simulation.py`.

The real commands and their conditional writes are tested on MongoDB, in tests/invariants.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from math import inf

from outbox.dispatch import commands as to
from outbox.model.delivery import IDENTITY_LENGTH
from outbox.store.deliveries.rows import lane_of
from outbox.store.events.candidates import Candidate, Found


@dataclass(eq=False)
class Event:
    number: int
    tenant: str
    routing_key: str
    ordering_key: str | None
    size: int
    published_at: float
    not_before: float = 0
    has_slow_filter: bool = False
    status: str = "PENDING"
    claims: int = 0
    expires_at: float = inf

    def __post_init__(self):
        self.name = self.identity = f"{self.number:0{IDENTITY_LENGTH}}"
        self.lane = (self.tenant, self.routing_key)
        self.line = self.ordering_key and (self.tenant, self.ordering_key)
        known = {name: getattr(self, name, None) for name in Candidate._fields}
        self.candidate = Candidate(**known | {"document_id": self})


@dataclass(eq=False)
class Delivery:
    id: str
    event: Event
    endpoint: str
    due: float
    status: str = "PENDING"  # Or BEHIND its ordering key, CLAIMED, RUNNING or DONE.
    tokens: list[str] = field(default_factory=list)
    expires_at: float = inf
    attempts: int = 0

    def __post_init__(self):
        self.lane = lane_of(self.endpoint, self.event.tenant)
        self.line = self.event.line and (self.lane, self.event.ordering_key)

    @property
    def is_claimed(self):
        return self.status in ("CLAIMED", "RUNNING")

    def waiting(self, row=None, routed=None):
        event = self.event
        return to.Waiting(self.id, event.name, event.size, self.due, bool(self.line), row, routed)


class SimulatedStore:
    def __init__(self, settings, capacity):
        self.settings, self.capacity = settings, capacity
        self.endpoints = {}
        self.bindings = defaultdict(list)  # These are endpoint ids, by tenant and routing key.
        self.events = []
        self.open = {}  # These are the deliveries that are not DONE, by id.
        self.done = set()
        self.lines = defaultdict(list)  # The first of each is its head, once it is promoted.
        self._tokens = count()

    def new_token(self):
        return f"token {next(self._tokens)}"

    def survey(self, command, now):
        claims, due = [], {}
        for one in self.open.values():
            if one.is_claimed:
                row = {"_id": one.id, "endpoint": one.endpoint, "tenant": one.event.tenant}
                row |= {"size": one.event.size, "claimTokens": list(one.tokens)}
                row |= {"claimExpiresAt": datetime.fromtimestamp(one.expires_at, UTC)}
                row |= {"worker": "worker"} if one.status == "RUNNING" else {}
                claims.append(row | ({"line": one.line} if one.line else {}))
            elif one.status == "PENDING" and one.due <= now + 2 * self.settings.poll_interval:
                due[one.lane] = min(one.due, due.get(one.lane, inf))
        ids = {*command.endpoint_ids, *(row["endpoint"] for row in claims)}
        return to.Surveyed(self.capacity, claims, due, self._load([*sorted(ids), *due]))

    def find(self, command, now):
        pending = [event for event in self.events if event.status == "PENDING"]
        pending.sort(key=lambda event: event.lane)
        results = []
        for tenant, skip, after, limit in command.searches:
            part = 0 if tenant is None else 1
            events = [
                event
                for event in pending
                if tenant in (None, event.tenant) and event.lane[part] not in skip
                if (event.lane[part],) > after
            ][:limit]
            is_full = len(events) == limit
            last = (events[-1].lane[part],) if is_full else ()
            results.append(Found([event.candidate for event in events], is_full, last))
        return results

    def route(self, command, now):
        unstored, due, weights, left, slow, ids = [], set(), {}, [], [], []
        wanted = [candidate.document_id for candidate in command.events]
        events = [one for one in map(self._in_turn(), wanted) if one]
        for event in sorted(events, key=lambda event: event.number):
            event.claims += 1
            if event.has_slow_filter or any(event.tenant == one.tenant for one in slow):
                slow += [] if any(event.tenant == one.tenant for one in slow) else [event]
                left.append(event.candidate)
                continue
            ids += (bound := self.bindings[event.lane])
            weights[event.lane] = max(1, len(bound))
            at = max(now, event.not_before)
            new = [Delivery(f"{event.identity}-{id_}", event, id_, at) for id_ in bound]
            if event.claims > 1 or event.line or at > now or not new:
                event.status = "ROUTED"
                due |= {one.lane for one in new if self._insert(one)}
                continue
            event.status, event.expires_at = "CLAIMED", now + self.settings.claim_timeout
            routed = to.RoutedEvent(event.identity, event, "", (), len(new))
            for one in new:
                row = {"lane": one.lane, "tenant": event.tenant, "routingKey": event.routing_key}
                row |= {"delivery": one} | ({"sole": True} if len(new) == 1 else {})
                unstored.append(one.waiting(row, routed))
        endpoints = {id_: command.known.get(id_, self.endpoints[id_]) for id_ in ids}
        more = bool(events) and not {*wanted} <= {*events}
        return to.Routed(
            unstored, endpoints, sorted(due | self._promote()), weights, left, slow, more
        )

    def filter(self, command, now):
        command.event.has_slow_filter = False
        return True

    def fetch(self, command, now):
        by_lane = defaultdict(list)
        for one in self.open.values():
            if one.status == "PENDING" and one.due <= now + 2 * self.settings.poll_interval:
                by_lane[one.lane].append(one)
        found = {}
        for lane, wanted in command.counts.items():
            rows = sorted(by_lane[lane], key=lambda one: (one.due, one.event.number))
            newest = [one for one in rows if one.due <= now][-1:]
            found[lane] = [one.waiting() for one in (wanted < 0 and newest) or rows[: abs(wanted)]]
        return to.Fetched(found, self._load(command.counts))

    def claim(self, waiting, token, now):
        """Returns the delivery, if the claim was made."""
        if waiting.row and not self._insert(waiting.row["delivery"]):
            return None
        one = self.open.get(waiting.delivery_id)
        if one is None or one.status != "PENDING" or one.due > now:
            return None
        one.status, one.tokens = "CLAIMED", [token]
        one.expires_at = now + self.settings.claim_timeout
        return one

    def keep(self, command, now):
        for one in command.deliveries:
            self._insert(one.row["delivery"])
        return True

    def settle(self, command, now):
        for routed in command.events:
            event = routed.ref
            ids = {f"{event.identity}-{id_}" for id_ in self.bindings[event.lane]}
            assert ids <= self.open.keys() | self.done, "marked ROUTED with a delivery unstored"
            if event.status == "CLAIMED" and event.claims == 1:
                event.status = "ROUTED"
        return to.Settled(sorted(self._promote()) if command.everything else ())

    def advance(self, command, now):
        return to.Settled(sorted(self._promote()))

    def finish(self, delivery):
        self.done.add(self.open.pop(delivery.id).id)
        delivery.status, event = "DONE", delivery.event
        if delivery.line:
            self.lines[delivery.line].remove(delivery)
        elif len(self.bindings[event.lane]) == 1 and event.status == "CLAIMED":
            event.status = "ROUTED"  # The worker finishes an event that has one delivery.

    def _in_turn(self):
        """Returns a function that gives, for a candidate, the event to claim in its place."""
        lines = defaultdict(list)
        for event in self.events:
            if event.line and event.status == "PENDING":
                lines[event.line].append(event)

        def in_turn(event):
            if event.line:
                return lines[event.line].pop(0) if lines[event.line] else None
            return event if event.status == "PENDING" else None

        return in_turn

    def _insert(self, delivery):
        if delivery.id in self.open or delivery.id in self.done:
            return False
        self.open[delivery.id] = delivery
        if delivery.line:
            delivery.status = "BEHIND"
            self.lines[delivery.line].append(delivery)
        return True

    def _promote(self):
        heads = [line[0] for line in self.lines.values() if line and line[0].status == "BEHIND"]
        for head in heads:
            head.status = "PENDING"
        return {head.lane for head in heads}

    def _load(self, names):
        return {(id_ := name.partition(":")[0]): self.endpoints[id_] for name in names}
