"""The production scheduler in simulated time, where a seed decides every delay and fault.

Commands take effect some time after they are given, and their results come later still. The rules
are checked from what the store and the receivers see, and never from the scheduler's own counts.
"""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from heapq import heappop, heappush
from itertools import count
from math import inf

from outbox.dispatch import commands as to
from outbox.dispatch.scheduler import BURST_SECONDS, Scheduler
from outbox.model.delivery import slots_for
from outbox.model.endpoint import Endpoint, State
from outbox.model.hints import Ended, Hints
from outbox.settings import Settings
from outbox.store.monitoring.workers import Capacity
from outbox.store.shards import Partition
from tests.dispatch.simulation_store import Event, SimulatedStore

START = 1_800_000_000.0
DEFAULTS = Settings(claim_timeout=8, request_timeout=4)
_MAX_STEPS_AT_ONE_TIME = 200


class Simulation:
    """`faults` is the chance of each fault, which ends when the history comes to rest."""

    def __init__(self, seed, *, batch=500, slots=1000, faults=0.0):
        self.random, self.faults = random.Random(seed), faults
        self.settings = DEFAULTS.model_copy(update={"batch_size": batch})
        self.store = SimulatedStore(self.settings, Capacity(slots, frozenset(["worker"])))
        self.now = START
        self.claimed = []  # It has the delivery of each claim that a poller has published.
        self.handed_back = []
        self.is_worker_stopping = False
        self.recovered = 0
        self.seconds_to_route = 0  # A round of routing takes this much longer for each event.
        self.seconds_to_claim = 0  # A `Send` takes this much longer for each stored delivery.
        self._routes = []
        self._answer_times = {}
        self._closed_since = {}
        self._claim_times = defaultdict(list)  # This leader's claims had these times, by endpoint.
        self._agenda, self._order = [], count()
        self._elect()
        self._recover()

    # What a history does.

    def add_endpoint(self, tenant, lanes, *, seconds=0.01, **options):
        id_ = f"endpoint{len(self.store.endpoints)}"
        self.store.endpoints[id_] = Endpoint(id_, tenant, id_, "webhook", **options)
        self._answer_times[id_] = seconds
        for lane in lanes:
            self.store.bindings[lane].append(id_)
        return id_

    def publish(self, tenant, key, ordering_key=None, size=100, *, announce=True, **options):
        event = Event(len(self.store.events), tenant, key, ordering_key, size, self.now, **options)
        self.store.events.append(event)
        if announce and not self._fails():
            self._after(0.001, self._tell, self._leader, event.candidate)
        return event

    def change(self, id_, **fields):
        self.store.endpoints[id_] = endpoint = replace(self.store.endpoints[id_], **fields)
        if endpoint.is_active and not endpoint.hold_until:
            self._closed_since.pop(id_, None)
        else:
            self._closed_since[id_] = self.now

    def hold(self, id_, seconds):
        self.change(id_, hold_until=datetime.fromtimestamp(self.now + seconds, UTC))

    def crash_leader(self):
        self._leader = None
        self._after(self.random.uniform(0, 2), self._elect)

    def step_down(self):
        self._tell(self._leader, to.Signal.CLOSE)

    def poll(self):
        self._tell(self._leader, to.Signal.POLL)

    @property
    def has_leader(self):
        return self._leader is not None

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end, steps = self.now + seconds, 0
        while not until():
            wake_at = self._leader.wake_at if self._leader else inf
            time = max(self.now, min(wake_at, self._agenda[0][0]))
            if time > end:
                self.now = end
                return False
            steps, self.now = (steps + 1 if time == self.now else 0), time
            if wake_at < self._agenda[0][0]:
                assert steps < _MAX_STEPS_AT_ONE_TIME, "the scheduler spins"
                self._tell(self._leader)
            else:
                _, _, action, args = heappop(self._agenda)
                action(*args)
        return True

    def come_to_rest(self, seconds):
        self.faults, store = 0, self.store
        for id_ in store.endpoints:
            self.change(id_, state=State.ACTIVE, hold_until=None)

        def is_done():
            return not store.open and all(event.status == "ROUTED" for event in store.events)

        assert self.run(seconds, is_done), "work was stranded"
        assert len(store.done) == sum(len(store.bindings[event.lane]) for event in store.events)

    # The poller.

    def _elect(self):
        self._leader = Scheduler(self.settings, Partition())
        self._claim_times.clear()
        self._routes = []
        self._tell(self._leader)

    def _tell(self, leader, *facts):
        if leader is None or leader is not self._leader:
            return
        done = [fact.command for fact in facts if isinstance(fact, to.Done)]
        self._routes = [one for one in self._routes if not any(one is other for other in done)]
        for command in leader.step(self.now, facts):
            if isinstance(command, to.Send):
                self._check_rates(command)
            delay = 1.5 if isinstance(command, to.Filter) else self._delay()
            if isinstance(command, to.Send):
                delay += sum(one.row is None for one in command.deliveries) * self.seconds_to_claim
            if isinstance(command, to.Route):
                self._check_tenants(command)
                delay += len(command.events) * self.seconds_to_route
            self._after(delay, self._carry_out, leader, command)
        if leader.is_closing and leader.is_idle:
            self.crash_leader()

    def _carry_out(self, leader, command):
        if leader is not self._leader:
            return
        result, name = None, type(command).__name__.lower().removesuffix("busy")
        if not self._fails(0.2):
            result = (self._send if name == "send" else getattr(self.store, name))(
                command, self.now
            )
        result = None if self._fails(0.2) else result
        self._after(self._delay(), self._tell, leader, to.Done(command, result))

    def _send(self, command, now):
        token, broker_fails = self.store.new_token(), self._fails()
        made = [one for w in command.deliveries if (one := self.store.claim(w, token, now))]
        self._check_claims(made)
        for delivery in made:
            if broker_fails:
                delivery.status = "PENDING"
            else:
                self.claimed.append(delivery)
        if not broker_fails:
            self._after(self._delay(), self._start, [d for d in made if not self._fails()], token)
        return to.Sent(
            token, len(made) == len(command.deliveries) and not broker_fails, broker_fails
        )

    # The workers and recovery.

    def _start(self, deliveries, token):
        ours = [one for one in deliveries if one.status == "CLAIMED" and token in one.tokens]
        if self.is_worker_stopping or self._fails():
            self.is_worker_stopping = False
            self.handed_back += ours
            for one in ours:
                one.status = "PENDING"
            self._hint(Hints(returned=True))
            return
        for one in ours:
            self._begin(one, token)
        self._hint(Hints(started=[one.id for one in ours]))

    def _begin(self, delivery, token):
        delivery.status, delivery.expires_at = "RUNNING", self.now + self.settings.claim_timeout
        if not self._fails():  # Otherwise the worker dies.
            seconds = self._answer_times[delivery.endpoint] * self.random.uniform(0.5, 1.5)
            self._after(seconds, self._finish, delivery, token)

    def _finish(self, delivery, token):
        if self._fails(2):
            delivery.status, delivery.due = "PENDING", self.now + self.random.choice([0.01, 0.5, 3])
            self._hint(Hints(ended=[Ended(delivery.id, token, failed=True)]))
            return
        store, heir = self.store, ()
        store.finish(delivery)
        line, endpoint = store.lines.get(delivery.line), store.endpoints[delivery.endpoint]
        may_start_next = line and not endpoint.rate_limit and endpoint.id not in self._closed_since
        if (
            may_start_next
            and line[0].event.size <= delivery.event.size
            and self.random.random() < 0.7
        ):
            heir = (line[0].id, store.new_token())
            line[0].tokens = [heir[1]]
            self._begin(line[0], heir[1])
        unsettled = bool(delivery.line) or len(store.bindings[delivery.event.lane]) > 1
        self._hint(Hints(ended=[Ended(delivery.id, token, False, unsettled, *heir)]))

    def _hint(self, hints):
        delays = [] if self._fails(2) else [self._delay()]
        for delay in delays + ([self.random.uniform(0, 3)] if self._fails(4) else []):
            self._after(delay, lambda: self._tell(self._leader, hints))

    def _recover(self):
        for event in self.store.events:
            if event.status == "CLAIMED" and event.expires_at <= self.now:
                event.status = "PENDING"
                self.recovered += 1
        for one in self.store.open.values():
            if one.is_claimed and one.expires_at <= self.now:
                self.recovered += 1
                if self.random.random() < 0.5:
                    one.status = "PENDING"
                    continue
                token = self.store.new_token()
                one.tokens = [*(one.tokens if one.status == "CLAIMED" else ()), token]
                one.status, one.expires_at = "CLAIMED", self.now + self.settings.claim_timeout
                self._after(self._delay(), self._start, [one], token)
        self._after(2, self._recover)

    # The rules.

    def _check_claims(self, made):
        store, settings = self.store, self.settings
        claims = [one for one in store.open.values() if one.is_claimed]
        by_endpoint = Counter(one.endpoint for one in claims)
        for id_ in {one.endpoint for one in made}:
            endpoint = store.endpoints[id_]
            assert by_endpoint[id_] <= endpoint.max_concurrency, "a cap was exceeded"
            is_held = endpoint.hold_until and endpoint.hold_until.timestamp() > self.now
            if (is_held or not endpoint.is_active) and not self.faults:
                noticed = self._closed_since[id_] + 2 * settings.poll_interval
                assert self.now <= noticed, "a closed endpoint got a claim"
        sizes = (one.event.size for one in claims)
        slots = sum(slots_for(size, settings.worker_bytes, settings.worker_slots) for size in sizes)
        assert slots <= store.capacity.slots, "the workers' slots were exceeded"

    def _check_tenants(self, route):
        in_hand = {event.tenant for other in self._routes for event in other.events}
        assert in_hand.isdisjoint(one.tenant for one in route.events), "two rounds share a tenant"
        self._routes.append(route)

    def _check_rates(self, command):
        for waiting in command.deliveries:
            endpoint = self.store.endpoints[waiting.delivery_id.partition("-")[2]]
            if rate := endpoint.rate_limit:
                (times := self._claim_times[endpoint.id]).append(self.now)
                for later, time in enumerate(reversed(times)):
                    allowed = rate * (self.now - time + BURST_SECONDS) + 0.01
                    assert later <= allowed, "a rate was exceeded"

    def _fails(self, weight=1):
        return self.faults and self.random.random() < weight * self.faults

    def _delay(self):
        return self.random.uniform(0, 0.5 if self._fails() else 0.01)

    def _after(self, seconds, action, *args):
        heappush(self._agenda, (self.now + seconds, next(self._order), action, args))
