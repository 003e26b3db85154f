"""MongoDB's calls and writes for each event. Unlike a time, these do not depend on the machine."""

from collections import Counter
from dataclasses import replace

import pytest
from outbox.dispatch.context import Context
from outbox.dispatch.route_pass import route_pending
from pymongo import MongoClient
from pymongo.monitoring import CommandListener

from outbox import NewEvent
from outbox.delivery.recording import record
from outbox.dispatch.settle import settle
from outbox.model.delivery import DONE
from outbox.model.reply import Outcome, Reply
from outbox.store import Store
from outbox.store.events.queries import Skip
from tests.support.dispatching import Leader, count, start_claims


class Costs(CommandListener):
    def __init__(self):
        self.total = Counter()

    def started(self, event):
        self.total["calls"] += event.command_name != "hello"

    def succeeded(self, event):
        if event.command_name in ("insert", "update"):
            self.total[f"{event.command_name}s"] += event.reply.get("nModified", event.reply["n"])
        elif event.command_name == "findAndModify":
            self.total["updates"] += event.reply["lastErrorObject"]["n"]

    def failed(self, event):
        pass


@pytest.fixture
def costs():
    return Costs()


@pytest.fixture
def poller(mongo_url, settings, costs, store, monkeypatch):
    # A slow machine must not make a write give way, or a success look for failures to clear.
    monkeypatch.setattr("outbox.store.events.locks._PATIENCE", 60)
    monkeypatch.setattr("outbox.delivery.health._JUST_READ", 600)
    monkeypatch.setattr("outbox.delivery.starting.LINE_TURN", 600)
    monkeypatch.setattr("outbox.delivery.next_in_key.READ_AHEAD_FOR", 600)
    with MongoClient(mongo_url, event_listeners=[costs]) as client:
        yield Leader(Store(client.get_default_database(), settings), settings)


def work(poller):
    """Do a worker's part for all that was published."""
    store, settings = poller.store, poller.settings
    claims, poller.outlet.sent = poller.outlet.sent, []
    jobs = start_claims(store, settings, claims, claims[0].token) if claims else []
    while jobs:
        for job in jobs:
            job.reply, job.decision = Reply(Outcome.SUCCEEDED), DONE
        jobs = record(store, settings, jobs, "worker", go_on=True)


def deliver_all(db, poller):
    while count(db.outbox_events, "DONE") < db.outbox_events.count_documents({}):
        poller.run()
        work(poller)
        settle(poller.store, poller.store.clock.now(), 1000)


def test_a_lone_event(db, store, settings, outbox, add_endpoint, poller, costs):
    add_endpoint()
    outbox.publish("a")
    deliver_all(db, poller)
    poller.run()
    outbox.publish("a")
    announced = store.event_queries.pending_except([], Skip([], []), 1)
    costs.total.clear()
    context = Context(poller.store, poller.outlet, store.clock, settings, poller.state, max_age=600)
    route_pending(replace(context, is_shared=True), announced)
    work(poller)
    assert count(db.outbox_events, "DONE") == 2
    assert costs.total == {"calls": 10, "inserts": 2, "updates": 4}


def test_a_backlog_over_ten_endpoints(db, outbox, add_endpoint, poller, costs):
    for number in range(10):
        add_endpoint(f"hook{number}", [str(number)])
    outbox.publish_many(NewEvent(str(n % 10)) for n in range(1000))
    deliver_all(db, poller)
    # Each event gets one more update if it has to wait for room at its endpoint.
    assert (costs.total["inserts"], costs.total["updates"]) == (2000, 5000)
    assert costs.total["calls"] <= 50


def test_one_ordering_key(db, outbox, add_endpoint, poller, costs):
    add_endpoint()
    outbox.publish_many(NewEvent("a", ordering_key="k") for _ in range(100))
    deliver_all(db, poller)
    assert (costs.total["inserts"], costs.total["updates"]) == (200, 703)
    assert costs.total["calls"] <= 5 * 100 + 45
