"""Which deliveries to read, which to claim next, and which to store. This module does no I/O.

A new delivery waits in memory for a moment, so that it can be inserted as claimed. Its event stays
CLAIMED meanwhile: if the poller dies, recovery has the event routed again.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from outbox.dispatch.commands import Endpoints, Fetch, Fetched, Lane, Send, Surveyed, Waiting
from outbox.dispatch.room import Room
from outbox.model.endpoint import Endpoint
from outbox.settings import Settings
from outbox.store.deliveries.rows import endpoint_of
from outbox.store.shards import Partition

_IN_MEMORY_SECONDS = 2.0
# A `Send` has a budget of one batch. A new delivery costs 1, and claiming a stored one this much.
_COST_OF_AN_UPDATE = 4
_LANES_IN_A_FETCH = 100
_SHORTEST_FETCH = 5
_REST_SECONDS_PER_LANE = 20e-6  # Planning looks at every lane, so it rests when there are many.


@dataclass(slots=True)
class _Lane:
    endpoint_id: str
    stored: deque[Waiting] = field(default_factory=deque)  # These were read ahead.
    unstored: deque[Waiting] = field(default_factory=deque)
    due: float = inf  # MongoDB has further deliveries of the lane from this time on.
    has_backlog: bool = False
    is_being_read: bool = False
    is_new: bool = True  # It has changed since the last survey began.


class DeliveryQueue:
    def __init__(self, settings: Settings, partition: Partition, room: Room) -> None:
        self._batch, self._partition, self._room = settings.batch_size, partition, room
        self._patience = min(_IN_MEMORY_SECONDS, settings.claim_timeout / 8)
        self._lanes: dict[str, _Lane] = {}
        self._rests_until = 0.0
        self.endpoints: dict[str, Endpoint | None] = {}
        self.unstored: Counter[str | Lane] = Counter()  # It counts by tenant and by routing key.
        self.to_keep: list[Waiting] = []
        self.has_changed = False
        self.wake_at = inf

    def add(self, deliveries: Iterable[Waiting], endpoints: Endpoints, now: float) -> None:
        self.endpoints = {**endpoints, **self.endpoints}
        for delivery in deliveries:
            assert delivery.row is not None
            self.count(delivery, 1)
            lane = self._lane(delivery.row["lane"])
            waits = not lane.has_backlog and self._takes_new(lane, now)
            (lane.unstored if waits else self.to_keep).append(delivery)

    def count(self, delivery: Waiting, sign: int) -> None:
        if row := delivery.row:
            for key in (row["tenant"], (row["tenant"], row["routingKey"])):
                self.unstored[key] += sign
                if not self.unstored[key]:
                    del self.unstored[key]

    def note_due(self, name: str, due: float) -> None:
        """MongoDB has a delivery that is due then. It may belong before those that were read."""
        lane = self._lane(name)
        if lane.stored and due < lane.stored[0].due:
            lane.stored.clear()
        lane.due = min(lane.due, due)

    def is_ours(self, name: str) -> bool:
        endpoint = self.endpoints.get(endpoint_of(name))
        return endpoint is not None and self._partition.owns(endpoint.tenant)

    def begin_survey(self) -> set[str]:
        for lane in self._lanes.values():
            lane.is_new = False
        return {lane.endpoint_id for lane in self._lanes.values() if lane.unstored}

    def surveyed(self, survey: Surveyed) -> None:
        self._lanes = {
            name: lane
            for name, lane in self._lanes.items()
            if lane.is_new or lane.unstored or lane.is_being_read or name in survey.due
        }
        in_use = {lane.endpoint_id for lane in self._lanes.values()} & self.endpoints.keys()
        self.endpoints = {id_: self.endpoints[id_] for id_ in in_use} | dict(survey.endpoints)
        for name in filter(self.is_ours, survey.due):
            self.note_due(name, survey.due[name])
        self.has_changed = True

    def fetched(self, fetch: Fetch, result: Fetched | None, now: float) -> None:
        self.endpoints |= result.endpoints if result else {}
        for name, count in fetch.counts.items():
            lane = self._lane(name)
            lane.is_being_read = False
            if result is None or not (endpoint := self.endpoints[lane.endpoint_id]):
                continue  # The next survey comes back to it.
            rows = result.deliveries.get(name, ())
            due = [row for row in rows if row.due <= now]
            if self._room.is_closed(endpoint, now) or count != self._count(endpoint, count):
                lane.due = min(lane.due, now) if rows else lane.due
                continue
            lane.stored.extend(due)
            lane.has_backlog = len(due) == abs(count)
            if rows[len(due) :] or lane.has_backlog:
                lane.due = min(lane.due, now if lane.has_backlog else rows[len(due)].due)

    def plan(self, now: float, *, may_send: bool, may_fetch: bool) -> list[Send | Fetch]:
        """Call it only while no `Send` is under way."""
        if now < self._rests_until:
            self.wake_at = self._rests_until if self.has_changed else self.wake_at
            return []
        self.has_changed, self.wake_at = False, inf
        lanes = self._with_work(now)
        self._rests_until = now + _REST_SECONDS_PER_LANE * max(0, len(lanes) - _LANES_IN_A_FETCH)
        taken: list[Waiting] = []
        to_read: dict[str, _Lane] = {}
        served, budget = set(), self._batch
        self._room.awaited.clear()
        for turn in self._room.turns.order(lanes if may_send else ()):
            lane = lanes[turn]
            endpoint = self.endpoints.get(lane.endpoint_id)
            if budget <= 0:
                break
            if endpoint and (opens_at := self._room.opens_at(endpoint, now)) > now:
                self.wake_at = min(self.wake_at, opens_at)
            elif endpoint and (rows := lane.stored or self._sendable_unstored(lane, now)):
                if self._room.take(endpoint, turn, rows[0], now):
                    budget -= 1 if rows[0].row else _COST_OF_AN_UPDATE
                    taken.append(rows.popleft())
                    served.add(turn)
            # A lane is never read while its own claims are being written.
            elif may_fetch and lane.due <= now and turn not in served:
                to_read[turn[1]] = lane
        self._keep_those_left_waiting(now)
        commands: list[Send | Fetch] = [Send(taken)] if taken else []
        return commands + ([self._fetch(to_read, len(lanes))] if to_read else [])

    def keep_all(self) -> None:
        for lane in self._lanes.values():
            self.to_keep += lane.unstored
            lane.unstored.clear()

    def _keep_those_left_waiting(self, now: float) -> None:
        """This comes after the turns, or a slow `Send` would make a backlog of every quiet lane."""
        for lane in self._lanes.values():
            if lane.unstored:
                until = lane.unstored[0].due + self._patience
                if until <= now or not self._takes_new(lane, now):
                    self.to_keep += lane.unstored
                    lane.unstored.clear()
                    lane.has_backlog = True
                else:
                    self.wake_at = min(self.wake_at, until)

    def _with_work(self, now: float) -> dict[Lane, _Lane]:
        lanes = {}
        for name, lane in self._lanes.items():
            if lane.due > now:
                self.wake_at = min(self.wake_at, lane.due)
            if not lane.is_being_read and (lane.stored or lane.unstored or lane.due <= now):
                if lane.endpoint_id not in self.endpoints:
                    lanes["", name] = lane
                elif (endpoint := self.endpoints[lane.endpoint_id]) and self.is_ours(name):
                    lanes[endpoint.tenant, name] = lane
        return lanes

    def _fetch(self, lanes: dict[str, _Lane], busy: int) -> Fetch:
        counts = {}
        for name, lane in list(lanes.items())[:_LANES_IN_A_FETCH]:
            count = max(_SHORTEST_FETCH, 2 * self._batch // busy)
            if endpoint := self.endpoints.get(lane.endpoint_id):
                cap = endpoint.max_concurrency * endpoint.batch_size
                count = self._count(endpoint, min(count, 4 * cap))
            counts[name], lane.due, lane.is_being_read = count, inf, True
        return Fetch(counts)

    @staticmethod
    def _count(endpoint: Endpoint, usual: int) -> int:
        """Every other probe takes the newest delivery: the oldest may fail for its own sake."""
        if endpoint.probe_at is None:
            return max(2, usual)
        return 1 if endpoint.failures % 2 else -1

    def _sendable_unstored(self, lane: _Lane, now: float) -> deque[Waiting] | None:
        """They may go once nothing that is stored is due before them."""
        return lane.unstored if lane.due > now and self._takes_new(lane, now) else None

    def _takes_new(self, lane: _Lane, now: float) -> bool:
        endpoint = self.endpoints.get(lane.endpoint_id)
        if endpoint is None or endpoint.probe_at or not self._partition.owns(endpoint.tenant):
            return False
        return not self._room.is_closed(endpoint, now)

    def _lane(self, name: str) -> _Lane:
        lane = self._lanes.get(name) or self._lanes.setdefault(name, _Lane(endpoint_of(name)))
        lane.is_new = self.has_changed = True
        return lane
