import base64
from datetime import UTC, datetime, timedelta

from outbox.delivery.starting import start
from outbox.dispatch.context import Context, DispatchState
from outbox.dispatch.dispatch import dispatch
from outbox.store.events.claiming import EventClaimer
from outbox.store.events.queries import Skip
from outbox.store.monitoring.workers import Capacity

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes of test secret!").decode()


class Outlet:
    """A publisher that keeps what it is given, and fails for the events in `failing`."""

    def __init__(self):
        self.sent = []
        self.failing = set()

    def publish(self, claims):
        self.sent += [claim for claim in claims if claim.event_id not in self.failing]
        return {c.delivery_id: OSError("no route") for c in claims if c.event_id in self.failing}


class Leader:
    """Runs single dispatch passes on the real store."""

    def __init__(self, store, settings, slots=1000, partition=None):
        self.store = store
        self.settings = settings
        self.outlet = Outlet()
        self.state = DispatchState(store, Capacity(slots), partition)

    def run(self, clock=None, lease_lost=lambda: False, **overrides):
        settings = self.settings.changed(**overrides)
        clock = clock or self.store.clock
        return dispatch(Context(self.store, self.outlet, clock, settings, self.state, lease_lost))


def claim_events(store, claim, limit):
    """Claim pending events and do no more, as a poller does that then dies."""
    candidates = store.event_queries.pending_except([], Skip([], []), limit)
    EventClaimer(store.events, store.event_queries, store.event_locks).claim(claim, candidates)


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
