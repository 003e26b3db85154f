"""Which pending events to look for, and which to route next. This module does no I/O.

One search covers all quiet tenants. A tenant with many events is busy, and has a cursor of its own.
A search steps over what is in memory already, so it reaches a quiet lane behind any backlog.

Quiet and busy tenants each have a track, which searches and routes in turn. A tenant changes
tracks only while its own is at rest, so no two commands ever work on the same tenant.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import islice
from math import ceil, inf
from typing import Any

from outbox.dispatch.commands import (
    Endpoints,
    Filter,
    Find,
    FindBusy,
    Lane,
    Route,
    RouteBusy,
    Routed,
)
from outbox.dispatch.turns import Turns
from outbox.store.events.candidates import Candidate, Found, Search
from outbox.store.shards import Partition

# A round of routing has a budget of one batch. An event costs 1, and 1 more for this many bytes.
_BYTES_AS_ONE_EVENT = 16 * 1024
_EVENTS_IN_A_TURN = 10
_SEARCHES_AT_ONCE = 3
_BATCHES_IN_MEMORY = 40
_MAX_REMEMBERED = 1000
# No index steps over a blocked ordering key, so a search that was slow rests for a while.
_SLOW_SEARCH_SECONDS, _REST_FACTOR, _LONGEST_REST_SECONDS = 0.1, 10, 10.0


@dataclass(slots=True)
class _Lane:
    events: dict[bytes, Candidate] = field(default_factory=dict)
    is_backlog: bool = False  # MongoDB may have more of its events.


@dataclass(slots=True)
class _Cursor:
    is_due: bool = True
    after: tuple[Any, ...] = ()
    rests_until: float = 0.0
    reads_few: bool = False  # Its next search is short, as it may meet another poller's backlog.


@dataclass(slots=True)
class _Track:
    find: type[Find]
    route: type[Route]
    lanes: dict[Lane, _Lane] = field(default_factory=dict)
    turns: Turns = field(default_factory=Turns)
    has_just_searched: bool = False


class EventQueue:
    def __init__(self, batch: int, partition: Partition) -> None:
        self._batch, self._partition = batch, partition
        self._many = max(2, batch // 10)
        self._cursors: dict[str | None, _Cursor] = {None: _Cursor()}
        self._foreign: set[str] = set()  # A search steps over these tenants of other partitions.
        self._weights: dict[Lane, float] = {}
        self._filtering: dict[str, set[Lane]] = {}  # These lanes wait for their tenant's `Filter`.
        self._quiet, self._busy = _Track(Find, Route), _Track(FindBusy, RouteBusy)
        self.wake_at = inf

    def poll(self) -> None:
        for cursor in self._cursors.values():
            cursor.is_due = True

    def announced(self, event: Candidate) -> None:
        lanes = self._track_of(event.tenant).lanes
        lane = lanes.get(event.lane)
        if (lane and lane.is_backlog) or len(lanes) > _BATCHES_IN_MEMORY * self._batch:
            self._search_again(event.lane)
        else:
            self._add([event], is_backlog=False)

    def plan(
        self, now: float, under_way: Set[type], unstored: Mapping[str | Lane, int], known: Endpoints
    ) -> list[Find | Route]:
        """`unstored` counts the deliveries in memory, for each tenant and each lane of events."""
        self.wake_at = inf
        commands: list[Find | Route] = []
        for track in (self._quiet, self._busy):
            if track.find in under_way or track.route in under_way:
                continue
            if track is self._quiet:
                self._note_busy_tenants()
            events = self._next_round(track, unstored) if track.has_just_searched else []
            if not events and (searches := self._next_searches(track, now)):
                track.has_just_searched = True
                commands.append(track.find(searches))
            elif events := events or self._next_round(track, unstored):
                track.has_just_searched = False
                commands.append(track.route(events, dict(known)))
        return commands

    def found(self, search: Search, found: Found, now: float) -> None:
        own = [event for event in found.events if self._partition.owns(event.tenant)]
        self._add(own, is_backlog=found.is_full)
        cursor = self._cursors[search.tenant]
        cursor.after = found.after
        if found.seconds > _SLOW_SEARCH_SECONDS:
            cursor.rests_until = now + min(_REST_FACTOR * found.seconds, _LONGEST_REST_SECONDS)
        if search.tenant is not None:
            self._cursors[search.tenant] = self._cursors.pop(search.tenant)
            return
        if len(self._foreign) > _MAX_REMEMBERED:
            self._foreign.clear()
        counts = Counter(event.tenant for event in found.events)
        cursor.reads_few = self._partition.of > 1 and max(counts.values(), default=0) >= self._many
        for tenant, count in counts.items():
            if tenant and count >= self._many and self._partition.owns(tenant):
                self._make_busy(tenant, _Cursor(found.is_full, rests_until=cursor.rests_until))
                cursor.rests_until = 0.0  # The busy tenant bears the rest, and no other.
            elif not self._partition.owns(tenant):
                self._foreign.add(tenant)

    def routed(self, route: Route, result: Routed) -> list[Filter]:
        if len(self._weights) > _MAX_REMEMBERED:
            self._weights.clear()
        for name, count in Counter(event.lane for event in route.events).items():
            if (weight := result.weights.get(name)) is not None:
                surprise = count * (weight - self._weights.pop(name, 1))
                turns = self._track_of(name[0]).turns
                turns.charge(name, max(0, min(ceil(surprise), 10 * self._batch)))
                self._weights |= {name: weight} if weight > 1 else {}
            if result.more:
                self._search_again(name)
        left: dict[Lane, dict[bytes, Candidate]] = defaultdict(dict)
        for event in result.left:
            left[event.lane][event.name] = event
        for name, first in left.items():
            lane = self._track_of(name[0]).lanes.setdefault(name, _Lane())
            lane.events = first | lane.events
        filters = [Filter(event) for event in result.slow if event.tenant not in self._filtering]
        for slow in result.slow:
            self._filtering.setdefault(slow.tenant, set()).add((slow.tenant, slow.routing_key))
        return filters

    def filtered(self, tenant: str) -> None:
        for name in self._filtering.pop(tenant):
            self._search_again(name)

    def _add(self, events: Iterable[Candidate], *, is_backlog: bool) -> None:
        for event in events:
            lanes = self._track_of(event.tenant).lanes
            lane = lanes.get(event.lane) or lanes.setdefault(event.lane, _Lane())
            lane.events[event.name] = event
            lane.is_backlog |= is_backlog or len(lane.events) >= self._many

    def _search_again(self, lane: Lane) -> None:
        self._cursors.get(lane[0], self._cursors[None]).is_due = True

    def _track_of(self, tenant: str | None) -> _Track:
        return self._busy if tenant and tenant in self._cursors else self._quiet

    def _note_busy_tenants(self) -> None:
        """Announced events, or a wide fan-out, can make a tenant busy without any search."""
        work: dict[str, float] = defaultdict(float)
        for name, lane in self._quiet.lanes.items():
            work[name[0]] += len(lane.events) * self._weights.get(name, 1)
        for tenant, amount in work.items():
            if tenant and amount >= self._many:
                everyone = self._cursors[None]
                self._make_busy(tenant, _Cursor(everyone.is_due or bool(everyone.after)))

    def _make_busy(self, tenant: str, cursor: _Cursor) -> None:
        self._cursors[tenant] = cursor
        for name in [name for name in self._quiet.lanes if name[0] == tenant]:
            self._busy.lanes[name] = self._quiet.lanes.pop(name)

    def _next_searches(self, track: _Track, now: float) -> list[Search]:
        sizes: dict[str | None, Counter[str]] = defaultdict(Counter)
        for (tenant, key), lane in track.lanes.items():
            sizes[tenant][key] = len(lane.events)
            sizes[None][tenant] += len(lane.events)
        searches: list[Search] = []
        for scope, cursor in list(self._cursors.items()):
            if self._track_of(scope) is not track:
                continue
            if not (cursor.is_due or cursor.after):
                if scope and not sizes[scope]:
                    del self._cursors[scope]
            elif cursor.rests_until > now:
                self.wake_at = min(self.wake_at, cursor.rests_until)
            elif len(searches) < _SEARCHES_AT_ONCE and (search := self._search(scope, sizes)):
                cursor.is_due &= bool(cursor.after)  # Only a search from the start sees all.
                searches.append(search)
        return searches

    def _search(self, scope: str | None, sizes: Mapping[str | None, Counter[str]]) -> Search | None:
        own = sizes[scope]
        if scope is None:
            skip = {*filter(None, self._cursors), *self._foreign}
        else:
            skip = {key for key, size in own.items() if size >= self._many}
        is_full = sizes[None].total() >= _BATCHES_IN_MEMORY * self._batch
        if is_full or sum(size for name, size in own.items() if name not in skip) >= self._batch:
            return None
        limit = min(self._batch, max(2 * self._many, 4 * self._batch // (len(own) + 1)))
        cursor = self._cursors[scope]
        return Search(scope, sorted(skip), cursor.after, self._many if cursor.reads_few else limit)

    def _next_round(self, track: _Track, unstored: Mapping[str | Lane, int]) -> list[Candidate]:
        """A backlog is routed only just ahead of its endpoints. A quiet lane goes at once."""
        ahead = max(self._many // 2, self._batch // max(1, len(self._cursors) - 1))
        quiet, in_demand = set(), []
        for name, lane in track.lanes.items():
            if not (lane.is_backlog or unstored.get(name)):
                quiet.add(name)
            elif unstored.get(name[0], 0) >= ahead:
                continue
            if name not in self._filtering.get(name[0], ()):
                in_demand.append(name)
        events: list[Candidate] = []
        spent: Counter[str | None] = Counter()
        for name in track.turns.order(in_demand):
            if spent[None] >= self._batch:
                break
            if name in track.lanes and (name in quiet or spent[name[0]] < ahead):
                cost = self._take_turn(name, events, self._batch - spent[None])
                track.turns.serve(name)
                track.turns.charge(name, cost)
                spent.update({None: cost, name[0]: cost})
        if events:
            track.turns.halve_usage()
        return events

    def _take_turn(self, name: Lane, events: list[Candidate], budget: int) -> int:
        lanes = self._track_of(name[0]).lanes
        lane, weight, cost = lanes[name], self._weights.get(name, 1), 0.0
        for event in list(islice(lane.events.values(), _EVENTS_IN_A_TURN)):
            if cost < min(budget, _EVENTS_IN_A_TURN):
                events.append(lane.events.pop(event.name))
                cost += weight + event.size // _BYTES_AS_ONE_EVENT
        if lane.is_backlog and len(lane.events) < self._many:
            self._search_again(name)
        if not lane.events:
            del lanes[name]
        return ceil(cost)
