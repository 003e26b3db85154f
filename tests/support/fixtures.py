"""An outbox on the test's own database, and the ways to make it deliver."""

import pytest

from outbox import Outbox, handlers
from outbox.manage import Admin
from outbox.store import Store
from outbox.testing import drain as drain_database
from tests.support.dispatching import SECRET, Leader
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def _own_handlers(monkeypatch):
    monkeypatch.setattr(handlers, "declared", {})


@pytest.fixture
def _indexes_wanted():
    """`mongo_url` lends a test that uses this a database that may be prepared already."""


@pytest.fixture
def store(db, settings, _indexes_wanted):
    store = Store(db, settings)
    if not store.schema.is_initialised():
        store.prepare()
    return store


@pytest.fixture
def admin(store, settings):
    return Admin.from_store(store, settings)


@pytest.fixture
def outbox(db, store):
    return Outbox(db)


@pytest.fixture
def add_endpoint(admin, receiver):
    """Adds a webhook at /NAME of the receiver, by default bound to every key."""

    def add(name="hook", keys=("#",), **options):
        url = receiver.url(f"/{name}")
        return admin.endpoints.add(name, url, secret=SECRET, keys=list(keys), **options)

    return add


@pytest.fixture
def drain(db, settings):
    """Delivers what is due. With `finish`, goes on through retries until no event is open."""

    def run(finish=False, **overrides):
        values = dict(settings.given)
        values |= (
            {"retry_initial": 0.01, "retry_max": 0.01}
            if finish
            else {"retry_initial": 600, "retry_max": 600}
        )
        values |= overrides
        if not finish:
            return drain_database(db, **values)
        unfinished = {"status": {"$nin": ["DONE", "FAILED", "UNROUTED"]}}
        return wait_for(
            lambda: drain_database(db, **values) and not db.outbox_events.find_one(unfinished)
        )

    return run


@pytest.fixture
def leader(store, settings):
    return Leader(store, settings)


@pytest.fixture
def start(stack):
    """Starts real workers and a beat."""

    def run(workers=1, **env):
        stack.env.update(env)
        started = [stack.worker() for _ in range(workers)]
        stack.beat()
        stack.wait_until_ready()
        return started

    return run
