import logging
import threading

from pymongo.errors import WriteError

from outbox.dispatch.upkeep import run_chores
from outbox.logs import Outage
from outbox.store.shards import EVERYTHING
from tests.support.dispatching import ago
from tests.support.waiting import wait_for


def test_a_chore_that_keeps_failing_does_not_stop_the_others(db, store, settings, monkeypatch):
    def refuse(*_):
        raise WriteError("injected")

    db.outbox_events.insert_one({"status": "DONE", "retainFrom": ago(10**9)})
    monkeypatch.setattr(store.event_queries, "with_odd_status", refuse)
    polling, ended = Outage(logging.root, "poll"), threading.Event()
    thread = threading.Thread(target=run_chores, args=[store, settings, EVERYTHING, polling, ended])
    thread.start()
    try:
        wait_for(lambda: not db.outbox_events.find_one(), message="retention")
    finally:
        ended.set()
        thread.join()
