"""Pollers, workers, recovery and an operator, in any order, each held or killed at any call.

Two tenants lie in two partitions, and use the same ordering keys.
"""

from datetime import timedelta
from functools import partial, wraps
from typing import NamedTuple

from bson import Timestamp
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from pymongo.errors import AutoReconnect

from outbox.delivery.recording import report
from outbox.dispatch.partitions import Partition
from outbox.model.delivery import new_token
from outbox.model.hints import Hints
from outbox.model.names import partition_of
from outbox.model.reply import Outcome
from tests.invariants.actors import Actor, Stop, at_write
from tests.invariants.ledger import FINISHED, Ledger, Role
from tests.invariants.poller import Poller
from tests.invariants.rig import BrokenBroker, Broker, event


class Endpoint(NamedTuple):
    keys: tuple[str, ...]
    cap: int
    blocks: bool
    tenant: str


# Nodes 0 and 1 take turns to poll for the first tenant, and nodes 2 and 3 for the second.
FIRST, SECOND = (
    next(name for name in "abcdefgh" if partition_of(name, 2) == slot) for slot in (0, 1)
)
ENDPOINTS = [
    Endpoint(("one", "two"), 5, False, FIRST),
    Endpoint(("two",), 2, True, FIRST),
    Endpoint(("one", "two"), 1, False, SECOND),
]
SETTINGS = {
    "batch_size": 3,
    "max_attempts": 2,
    "max_crashes": 2,
    "breaker_threshold": 10**6,
}


def stops(writes):
    at_a_write = st.builds(
        at_write, st.integers(0, writes - 1), st.sampled_from(["before", "halfway", "after"])
    )
    return st.one_of(st.none(), at_a_write, st.builds(Stop, st.integers(0, 3 * writes)))


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["two", "one", "two", "none"]), st.sampled_from([None, "k", "k", "j"])
    ),
    min_size=1,
    max_size=4,
)
OUTCOMES = st.sampled_from(
    [Outcome.SUCCEEDED, Outcome.FAILED, Outcome.REJECTED, Outcome.UNAVAILABLE]
)
BROKERS = st.sampled_from(["up", "up", "up", "down", "unsure"])
NODES = st.sampled_from([0, 0, 0, 1, 2, 2, 3])
PICK = st.integers(0, 7)
_MAX_ROUNDS = 200


def only_if(condition):
    """Not `precondition`: what Hypothesis draws must not depend on the order of random ids."""

    def decorate(step):
        @wraps(step)
        def guarded(self, *args, **kwargs):
            if condition(self):
                step(self, *args, **kwargs)

        return guarded

    return decorate


def add_endpoints(rig):
    """By id. The history needs no more than their limits and bindings."""
    return {
        rig.admin.for_tenant(tenant)
        .endpoints.add(
            f"endpoint-{cap}",
            "http://127.0.0.1:9/",
            keys=keys,
            max_concurrency=cap,
            block_on_failure=blocks,
        )
        .id: Endpoint(keys, cap, blocks, tenant)
        for keys, cap, blocks, tenant in ENDPOINTS
    }


class Outbox(RuleBasedStateMachine):
    def __init__(self, rig, endpoints):
        super().__init__()
        for collection in (rig.events, rig.deliveries, rig.attempts):
            collection.delete_many({})
        rig.broker = Broker()
        self.rig = rig
        self.pollers = {}  # These hold the lease, by partition.
        self.deposed = []
        self.ledger = Ledger(rig, endpoints)
        self.held = []  # (actor, role)
        self.running = []  # for each worker, the jobs that it has started
        self.consumed = []  # messages
        self.caps_may_break = self.ends_late = self.broken = False

    @initialize(
        events=EVENTS,
        steps=st.integers(0, 3),
        late=st.booleans(),
        reverse=st.booleans(),
        stop=stops(3),
    )
    def begin(self, events, steps, late, reverse, stop):
        """A history is short, so it gets a head start."""
        self.ends_late, self.rig.calls_reversed = late, reverse
        self.insert_and_dispatch(events, leader=2)
        self.insert_and_dispatch(events)
        if steps > 0:
            self.settle()
            self.dispatch()
        if steps > 1:
            self.start()
        if steps > 2:
            self.work_without_a_fault(Outcome.REJECTED)
        self.insert_and_dispatch(events, stop=stop)

    @rule(events=EVENTS, tenant=st.sampled_from([FIRST, SECOND]))
    def insert(self, events, tenant=FIRST):
        for routing_key, key in events:
            number = len(self.ledger.inserted)
            # The ids fall, so only `seq` has the order.
            document = event(f"e{number}", _id=-number, routingKey=routing_key, seq=Timestamp(0, 0))
            document |= {"payload": f"body {number}", "tenant": tenant} | (
                {"orderingKey": key} if key else {}
            )
            self.ledger.inserted[document["eventId"]] = document
            self.rig.events.insert_one(document)

    @rule(leader=NODES, broker=BROKERS, ticks=st.booleans(), stop=stops(5))
    def dispatch(self, leader=0, broker="up", ticks=True, stop=None):
        """Without a tick, the poller knows only what it remembers and what hints have told it."""
        slot = leader // 2
        if slot in self.pollers and self.pollers[slot].node != leader:
            self._depose(slot)
        if slot not in self.pollers:
            self.pollers[slot] = Poller(self.rig, Partition(slot, 2), leader)
        if ticks:
            self.rig.advance(self.rig.settings.poll_interval)
        poller = self.pollers[slot]
        poller.publisher = self._publisher(broker)
        self._act(Role("leader", poller=poller), poller.work, stop)

    @rule(pick=PICK, stop=stops(2))
    @only_if(lambda self: self.deposed)
    def step_down(self, pick=0, stop=None):
        """A poller that has lost its lease stores what it has in memory, however late."""
        poller = self.deposed.pop(pick % len(self.deposed))
        poller.dispatcher.close()
        self._act(Role("leader", poller=poller), poller.work, stop)

    @rule(events=EVENTS, leader=NODES, stop=stops(5))
    def insert_and_dispatch(self, events, leader=0, stop=None):
        self.insert(events, FIRST if leader < 2 else SECOND)
        self.dispatch(leader, stop=stop)

    @rule(seconds=st.sampled_from([31, 31, 20, 1]))
    def let_time_pass(self, seconds):
        self.rig.advance(seconds)

    @rule(pick=PICK)
    @only_if(lambda self: self.rig.broker.messages)
    def lose_a_message(self, pick):
        self.rig.broker.messages.remove(_pick(self.rig.broker.messages, pick))

    @rule(skip=st.integers(0, 2), count=st.integers(1, 6), repeat=st.booleans(), stop=stops(1))
    @only_if(lambda self: self.rig.broker.messages or self.consumed)
    def start(self, skip=0, count=100, repeat=False, stop=None):
        """With `repeat` the broker also delivers every earlier message again, however stale."""
        messages = self.rig.broker.messages
        first = skip if skip < len(messages) else 0
        claims = messages[first : first + count]
        del messages[first : first + count]
        self.consumed += claims
        if repeat or not claims:
            claims = list(self.consumed)
        run_id = new_token(self.rig.clock.now())

        def work():
            if jobs := _persist(partial(self.rig.start, claims, run_id)):
                self.running.append(jobs)

        received = frozenset((claim.delivery_id, claim.token) for claim in claims)
        self._act(Role("worker", run_id, received), work, stop)

    @rule(pick=PICK, outcome=OUTCOMES, start_next=st.booleans(), hints=st.booleans(), stop=stops(4))
    @only_if(lambda self: self.running)
    def finish(self, pick=0, outcome=Outcome.SUCCEEDED, start_next=True, hints=True, stop=None):
        jobs = self.running.pop(pick % len(self.running))
        for job in jobs:
            assert job.event.body == self.ledger.inserted[job.claim.event_id]["payload"].encode()
            self.ledger.replies[job.run.delivery_id][outcome] += 1
        # A worker goes on with a line only while its own claim lasts.
        claims = [self.ledger.deliveries.get(job.run.delivery_id, {}) for job in jobs]
        start_next &= all(row.get("run") == jobs[0].run.id for row in claims)

        def work():
            if successors := _persist(partial(self.rig.finish, jobs, outcome, start_next)):
                self.running.append(successors)
            for poller in self.pollers.values() if hints else ():
                poller.dispatcher.tell(Hints.of(map(report, jobs)))

        self._act(Role("worker", jobs[0].run.id, jobs=tuple(jobs)), work, stop)

    @rule(pick=PICK)
    @only_if(lambda self: self.running)
    def keep_alive(self, pick=0):
        runs = [job.run for job in _pick(self.running, pick)]
        until = self.rig.clock.now() + timedelta(seconds=self.rig.settings.claim_timeout)
        self._act(
            Role("worker", runs[0].id),
            partial(self.rig.store.deliveries.extend_if_running, runs, until),
        )

    @rule(
        wait=st.sampled_from([31, 0]),
        broker=st.sampled_from(["up", "up", "down", "unsure", None]),
        limit=st.integers(0, 3),
        refill=st.booleans(),
        stop=stops(4),
    )
    def recover(self, wait=0, broker="up", limit=0, refill=True, stop=None):
        def work():
            result = self.rig.recover(self._publisher(broker), batch_limit=limit, refill=refill)
            assert result.error is None or isinstance(result.error, AutoReconnect), result.error
            assert limit == 0 or result.recovered <= limit, "recovery went past its limit"

        self.rig.advance(wait)
        # A worker that is paused until its claim has expired is not counted toward its cap.
        self.caps_may_break |= any(job.run.line for _, role in self.held for job in role.jobs)
        self._act(Role("recovery"), work, stop)

    @rule(limit=st.sampled_from([100, 100, 1]), stop=stops(4))
    def settle(self, limit=100, stop=None):
        self._act(Role("settler"), partial(self.rig.settle, limit), stop)

    @rule(outcome=OUTCOMES)
    def work_without_a_fault(self, outcome=Outcome.SUCCEEDED):
        """Takes a history further than single steps would."""
        if self.rig.broker.messages:
            self.start()
        while self.running:
            self.finish(outcome=outcome)
        self.settle()
        self._dispatch_everywhere()

    @rule(pick=PICK)
    @only_if(lambda self: self._with_status(*FINISHED))
    def replay(self, pick=0):
        row = _pick(self._with_status(*FINISHED), pick)
        store, now = self.rig.store, self.rig.clock.now()

        def reopen():
            if store.retention.keep([row["event"]], now):
                replay = store.deliveries.replay_if_finished
                replay([row["_id"]], row["status"], now, include_cancelled=True)

        self._act(Role("replay"), reopen)

    @rule(pick=PICK)
    @only_if(lambda self: self.ledger.deliveries)
    def cancel(self, pick=0):
        self._cancel([_pick(list(self.ledger.deliveries), pick)])

    # No leader is paused for as long as the retention, which is days.
    @rule(stop=stops(3))
    @only_if(lambda self: self._with_status(*FINISHED) and not self._is_held("leader"))
    def remove_finished(self, stop=None):
        self._retire_pollers()
        self._act(Role("retention"), self.rig.remove_finished, stop)

    @rule(pick=PICK, fate=st.sampled_from(["go on", "go on", "error", "die"]))
    @only_if(lambda self: self.held)
    def resume(self, pick=0, fate="go on"):
        actor, role = self.held.pop(pick % len(self.held))
        self._checked(role, partial(actor.resume, fate))
        if role.poller and fate == "die":
            role.poller.is_dead = True
            if self.pollers.get(slot := role.poller.node // 2) is role.poller:
                self._depose(slot)

    def teardown(self):
        try:
            if not self.broken:
                self._come_to_rest()
                self.ledger.check_the_end()
        finally:
            for actor, _ in self.held:
                actor.resume("die")

    def _come_to_rest(self):
        self.start(repeat=True)
        for pick in range(len(self.running)):
            self.keep_alive(pick)
        if self.ends_late:  # whoever is held or running goes on only after others took over
            self.insert_and_dispatch([("two", "k")], leader=1)
            self.recover(wait=31)
            self.dispatch(leader=1)
            self.start()
        while self.held:
            self.resume()
        while self.deposed:
            self.step_down()
        for _ in range(_MAX_ROUNDS):
            before = (self.ledger.deliveries, self.ledger.events)
            self.work_without_a_fault()
            rows = self.ledger.deliveries.values()
            if blocking := [r["_id"] for r in rows if r["status"] == "FAILED" and "headOf" in r]:
                self._cancel(blocking)
            if before == (self.ledger.deliveries, self.ledger.events):
                self.recover(wait=31)
                self.settle()
                self._dispatch_everywhere()
                if before == (self.ledger.deliveries, self.ledger.events):
                    return
        raise AssertionError("it never comes to rest")

    def _act(self, role, work, stop=None):
        def begin():
            if (actor := Actor(work, stop)).paused:
                self.held.append((actor, role))

        self._checked(role, begin)

    def _checked(self, role, step):
        self.broken = True
        step()
        self.ledger.observe(role)
        assert self.caps_may_break or self.ledger.within_caps(), "a cap was exceeded"
        self.broken = False

    def _dispatch_everywhere(self):
        for slot in (0, 1):
            self.dispatch(self.pollers[slot].node if slot in self.pollers else 2 * slot)

    def _depose(self, slot):
        self.deposed.append(poller := self.pollers.pop(slot))
        poller.has_lease = False
        # A write that is under way knows nothing of the lease.
        self.caps_may_break |= any(role.poller is poller for _, role in self.held)

    def _retire_pollers(self):
        for slot in list(self.pollers):
            self._depose(slot)
        while self.deposed:
            self.step_down()

    def _cancel(self, ids):
        self._act(
            Role("cancel"),
            partial(self.rig.store.deliveries.cancel_unless_running, ids, self.rig.clock.now()),
        )

    def _publisher(self, state):
        broker = self.rig.broker
        return {"up": broker, "down": BrokenBroker(), "unsure": BrokenBroker(broker)}.get(state)

    def _is_held(self, name):
        return any(role.name == name for _, role in self.held)

    def _with_status(self, *statuses):
        return [row for row in self.ledger.deliveries.values() if row["status"] in statuses]


def _pick(items, number):
    return items[number % len(items)]


def _persist(write):
    """As the engine does."""
    try:
        return write()
    except AutoReconnect:
        return write()
