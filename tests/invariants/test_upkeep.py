import threading
from contextlib import closing

from outbox.dispatch.loop import PollLoop
from outbox.dispatch.tenant_turns import Partition
from pymongo.errors import WriteError

from outbox.store import Store
from tests.invariants.rig import Broker, event
from tests.support.waiting import wait_for


def test_a_chore_that_keeps_failing_does_not_stop_the_others(rig, settings, monkeypatch):
    def refuse(*_):
        raise WriteError("injected")

    rig.events.insert_many([event("old", status="DONE", retainFrom=rig.clock.now().replace(2001))])
    with closing(Store.connect(settings)) as store:
        monkeypatch.setattr(store.event_queries, "with_odd_status", refuse)
        term = PollLoop(store, Broker(), settings, "node", Partition())
        leader = threading.Thread(target=term.serve)
        leader.start()
        try:
            wait_for(lambda: not rig.statuses(), message="retention")
        finally:
            term.end()
            leader.join()
