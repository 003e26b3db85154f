import base64
from concurrent.futures import Executor
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from outbox.delivery.starting import start
from outbox.dispatch.dispatcher import Dispatcher
from outbox.dispatch.partitions import Partition
from outbox.store.events.candidates import Search, Skip
from outbox.store.events.claiming import EventClaimer
from outbox.store.monitoring.workers import Capacity

SECRET_KEY = "a key for the tests and for nothing else"
SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes of test secret!").decode()


class RecordingPublisher:
    """A publisher that keeps what it is given, and fails for the events in `failing`."""

    def __init__(self):
        self.sent = []
        self.failing = set()

    def publish(self, claims):
        self.sent += [claim for claim in claims if claim.event_id not in self.failing]
        return {c.delivery_id: OSError("no route") for c in claims if c.event_id in self.failing}


class Inline(Executor):
    """Runs each of the scheduler's commands at once, on the caller's thread."""

    def submit(self, fn, /, *args):
        fn(*args)


class Round(NamedTuple):
    published: tuple[str, ...]  # eventIds
    claims: list
    more: bool


def dispatch(store, settings, publisher, capacity, partition=None, **options):
    """Run a new poller until it has nothing to do. Returns whether it did anything."""
    poller = Dispatcher(
        store,
        settings,
        publisher,
        lambda: capacity,
        partition or Partition(),
        threads=Inline(),
        **options,
    )
    poller.run(until=lambda: True)
    return poller.progress > 0


class Leader:
    """A poller on the real store, for which no worker starts or finishes anything."""

    def __init__(self, store, settings, slots=1000, partition=None):
        self.store, self.settings, self.partition = store, settings, partition
        self.publisher = RecordingPublisher()
        self.capacity = Capacity(slots)

    def run(self, lease_lost=lambda: False, **overrides):
        settings, before = self.settings.changed(**overrides), len(self.publisher.sent)
        more = dispatch(
            self.store,
            settings,
            self.publisher,
            self.capacity,
            self.partition,
            lease_lost=lease_lost,
        )
        claims = self.publisher.sent[before:]
        return Round(tuple(claim.event_id for claim in claims), claims, more)

    def run_to_the_end(self, **overrides):
        while self.run(**overrides).more:
            pass


def claim_events(store, claim, limit):
    """Claim pending events and do no more, as a poller does that then dies."""
    found = store.event_queries.pending(Search(None, [], (), limit), Skip([], []))
    EventClaimer(store.events, store.event_queries, store.event_locks).claim(claim, found.events)


def start_claims(store, settings, claims, run_id, worker="worker"):
    return start(store, settings, claims, run_id, worker, room=settings.worker_slots).jobs


def ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


def event(db, event_id):
    return db.outbox_events.find_one({"eventId": event_id})


def delivery(db, event_id):
    (found,) = db.outbox_deliveries.find({"eventId": event_id})
    return found


def attempts(db):
    return list(db.outbox_attempts.find(sort=[("_id", 1)]))


def count(collection, status):
    return collection.count_documents({"status": status})


def in_turn(*answers):
    """A `respond` that gives these answers one after another, and then repeats the last."""
    left = list(answers)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]
