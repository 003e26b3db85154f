import base64
from datetime import UTC, datetime, timedelta

from outbox.dispatch.dispatch import DispatchState, dispatch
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

    def __init__(self, store, settings, slots=1000):
        self.store = store
        self.settings = settings
        self.outlet = Outlet()
        self.state = DispatchState(Capacity(slots))

    def run(self, **overrides):
        settings = self.settings.changed(**overrides)
        return dispatch(self.store, self.outlet, self.store.clock, settings, self.state)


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
