"""A handler whose declaration changes while workers of the last release still run."""

import signal
from datetime import timedelta

import pytest

from outbox import NewEvent, handler, handlers
from outbox.endpoints.handler import releases
from outbox.endpoints.handler.declaring import Declarations
from outbox.store.monitoring.workers import WorkerRow
from tests.support.dispatching import ago, count, delivery, event
from tests.support.stack import READY
from tests.support.waiting import wait_for

RELEASE = """
import os
from outbox import handler

@handler("ledger", keys=os.environ["KEYS"].split(), transactional=True)
def book(event, session):
    row = {"key": event.routing_key, "declared": os.environ["KEYS"].split()}
    session.client.get_default_database().ledger.insert_one(row, session=session)
"""


# Each has 40 conditions, so together they are over the limit for one filter.
LONG_FILTERS = [{"$or": [{"n": n}] * 39} for n in (1, 2)]


def bound(db):
    return sorted(row["key"] for row in db.outbox_bindings.find())


def test_a_rolling_deploy_in_which_an_old_worker_restarts(db, outbox, stack, start):
    (stack.folder / "shop.py").write_text(RELEASE)
    (old,) = start(OUTBOX_HANDLERS="shop", KEYS="both dropped")
    stack.worker(KEYS="both added").wait_for_log(READY)
    old.signal(signal.SIGTERM)
    assert old.wait() == 0
    old = stack.worker()
    old.wait_for_log(READY)
    wait_for(lambda: bound(db) == ["added", "both", "dropped"])

    outbox.publish_many(NewEvent(key) for key in ("added", "both", "dropped") for _ in range(20))
    wait_for(lambda: count(db.outbox_events, "DONE") == 60)
    assert [row["key"] in row["declared"] for row in db.ledger.find()] == [True] * 60

    old.signal(signal.SIGTERM)
    wait_for(lambda: bound(db) == ["added", "both"])
    outbox.publish("added")
    wait_for(lambda: db.ledger.count_documents({}) == 61)


@pytest.fixture
def seen():
    return []


@pytest.fixture
def release(seen):
    """Makes this process, and so `drain`, a worker of the release with these options."""

    def declare(**options):
        handlers.declared.clear()
        handler("ledger", **{"keys": "a"} | options)(lambda event: seen.append(event.event_id))

    return declare


def run_elsewhere(store):
    """Start the declared release as another worker, which takes no deliveries in the test."""
    declarations = Declarations(store, handlers.declared.values())
    declarations.declare()
    row = WorkerRow(name="other", slots=1, seen_at=ago(0), declarations=declarations.ids)
    store.workers.heartbeat(row, ago(-600))


@pytest.mark.parametrize(
    ("old", "new", "published"),
    [
        ({}, {"keys": ["a", "b.*"]}, {"routing_key": "b.c"}),
        ({}, {"exchange": "billing"}, {"routing_key": "a", "exchange": "billing"}),
        ({"filter": {"n": 1}}, {"filter": {"n": 2}}, {"routing_key": "a", "payload": {"n": 2}}),
        (*({"filter": one} for one in LONG_FILTERS), {"routing_key": "a", "payload": {"n": 2}}),
        ({"filter": {"n": 1}}, {}, {"routing_key": "a", "payload": {"n": 2}}),
    ],
)
def test_events_wait_while_the_only_new_worker_restarts(
    db, outbox, drain, release, seen, old, new, published
):
    for options in (old, new, old):
        release(**options)
        drain()
    outbox.publish(**published, event_id="new")
    outbox.publish("a", {"n": 1}, event_id="old")
    drain(max_attempts=1)
    assert (seen, event(db, "new")["status"]) == (["old"], "ROUTED")
    assert "waits for a worker of the release" in delivery(db, "new")["lastError"]
    release(**new)
    drain(retry_now=True)
    assert seen == ["old", "new"]


def test_a_rollback_unbinds_the_key_and_keeps_what_waited_for_it(
    db, admin, outbox, drain, release, seen, monkeypatch
):
    for keys in ("a", ["a", "b"], "a"):
        release(keys=keys)
        drain()
    outbox.publish("b", event_id="e")
    drain()
    monkeypatch.setattr(releases, "ROLLBACK_AFTER", timedelta(0))
    drain(retry_now=True)
    assert (bound(db), seen, event(db, "e")["status"]) == (["a"], [], "FAILED")
    release(keys=["a", "b"])
    drain()
    admin.deliveries.replay(delivery(db, "e")["_id"])
    drain()
    assert seen == ["e"]


def test_an_old_worker_that_restarts_does_not_bring_its_options_back(store, admin, drain, release):
    release(max_concurrency=1)
    drain()
    release(max_concurrency=7)
    run_elsewhere(store)
    release(max_concurrency=1)
    drain()
    assert admin.endpoints.get("ledger").max_concurrency == 7
    store.workers.leave("other")
    drain()
    assert admin.endpoints.get("ledger").max_concurrency == 1


def test_a_worker_with_an_outdated_view_removes_no_newer_binding(db, store, drain, release):
    release()
    drain()
    outdated = store.endpoints.find("*", "ledger")
    release(keys=["a", "b"])
    drain()
    store.routes.replace_declared(outdated, [("events", "a")])
    assert bound(db) == ["a", "b"]


def test_the_list_of_past_releases_is_bounded(db, drain, release):
    for number in range(14):
        release(keys=f"key.{number}")
        drain()
    assert (bound(db), len(db.outbox_endpoints.find_one()["declarations"])) == (["key.13"], 11)
