"""The product's steps on a real store, taken one at a time, with a clock that the test moves."""

import math
from datetime import UTC, datetime, timedelta

from outbox.delivery.decide import decide
from outbox.delivery.recording import record
from outbox.dispatch.settle import settle
from outbox.manage import Admin
from outbox.model.delivery import new_token
from outbox.model.reply import Outcome, Reply
from outbox.recovery.mongo import MongoRecoveryStore
from outbox.recovery.phases import recover
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity
from tests.support.dispatching import dispatch, start_claims

CAPACITY = Capacity(slots=1000, workers=frozenset(["worker"]))


class Clock:
    """Each reading is a millisecond after the last, so tokens sort alike on every run."""

    def __init__(self):
        self.time = datetime.now(UTC).replace(microsecond=0)
        self.step = timedelta(milliseconds=1)

    def now(self):
        self.time += self.step
        return self.time

    estimate = now

    def monotonic(self):
        return self.time.timestamp()

    def sleep(self, seconds):
        self.time += timedelta(seconds=seconds)


class Broker:
    def __init__(self):
        self.messages = []

    def publish(self, claims):
        self.messages += claims
        return {}

    def take(self):
        messages, self.messages = self.messages, []
        return messages


class BrokenBroker:
    """Reports an error for each message. Given a broker, the messages arrive all the same."""

    def __init__(self, broker=None):
        self._broker = broker or Broker()

    def publish(self, claims):
        self._broker.publish(claims)
        return {claim.delivery_id: ConnectionError("the broker is away") for claim in claims}


class Rig:
    def __init__(self, settings, clock, **overrides):
        # A poller steps down when the broker has been away for half a lease, by the real clock.
        self.settings = settings.changed(**{"lease_time": 7200} | overrides)
        self.store = Store.connect(self.settings)
        self.admin = Admin.from_store(self.store, self.settings)
        self.events = self.store.collections.events
        self.deliveries = self.store.collections.deliveries
        self.attempts = self.store.collections.attempts
        self.store.clock = self.clock = clock
        self.broker = Broker()
        self.store.overlap = self._one_by_one
        self.calls_reversed = False

    def _one_by_one(self, *calls):
        """Calls that the product overlaps run on the actor's thread, in either order."""
        step = -1 if self.calls_reversed else 1
        return [call and call() for call in calls[::step]][::step]

    def add_endpoint(self, name, key="#", **options):
        """Nothing is ever sent to it: `finish` makes up the reply."""
        return self.admin.endpoints.add(name, "http://127.0.0.1:9/", keys=[key], **options).id

    def advance(self, seconds):
        self.clock.sleep(seconds)

    def expire_claims(self):
        self.advance(self.settings.claim_timeout + 1)

    def dispatch(self):
        """Run a new poller until it has nothing to do. Returns whether it did anything."""
        return dispatch(self.store, self.settings, self.broker, CAPACITY)

    def start(self, claims, run_id=None):
        run_id = run_id or new_token(self.clock.now())
        return start_claims(self.store, self.settings, claims, run_id) if claims else []

    def finish(self, jobs, outcome=Outcome.SUCCEEDED, start_next=False):
        """Returns the successors that were started."""
        for job in jobs:
            if job.decision is None:
                job.reply = Reply(outcome, outcome.value)
                job.decision = decide(job.run, job.reply, self.settings)
                job.turn_ends = job.safe_until = math.inf  # Only the test's clock counts here.
        return record(self.store, self.settings, jobs, "worker", start_next=start_next)

    def settle(self, limit=100):
        return settle(self.store, self.clock.now(), limit)

    def recover(self, publisher, **options):
        return recover(MongoRecoveryStore(self.store, self.settings), publisher, **options)

    def remove_finished(self):
        now, remove = self.clock.now(), self.store.retention.remove_events
        return remove(now, now, 100) | remove(now, now, 100, dead_letters=True)

    def drain(self, outcome=Outcome.SUCCEEDED):
        """Work until nothing is due. Returns the eventIds that were sent, in order."""
        sent = []
        for _ in range(50):
            has_worked = self.dispatch()
            jobs = self.start(self.broker.take())
            sent += [job.claim.event_id for job in jobs if job.decision is None]
            self.finish(jobs, outcome)
            if not (has_worked or jobs):
                return sent
        raise AssertionError(f"the leader never comes to rest; it sent {sent}")

    def statuses(self):
        return {row["eventId"]: row.get("status") for row in self.events.find({}, _STATUS)}


_STATUS = {"eventId": 1, "status": 1}


def event(event_id, **fields):
    return {"eventId": event_id, "routingKey": "order.paid", "status": "PENDING"} | fields
