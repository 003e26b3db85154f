"""Handlers that may have crashed their worker run in child processes."""

import pytest

from outbox.endpoints.handler.isolation import MAX_CHILDREN
from tests.support.dispatching import count, delivery
from tests.support.waiting import wait_for


@pytest.fixture
def worker(start):
    (worker,) = start(OUTBOX_HANDLERS="tests.endpoints.handler.suspect", OUTBOX_MAX_CRASHES="2")
    return worker


@pytest.fixture
def publish_suspects(db, admin, outbox, worker, tmp_path):
    """Events whose deliveries were in flight when a worker died."""

    def publish(key, number):
        admin.endpoints.pause("suspect")
        for event_id in range(number):
            outbox.publish(key, str(tmp_path), event_id=f"{key}-{event_id}")
        wait_for(lambda: count(db.outbox_deliveries, "PENDING") == number)
        db.outbox_deliveries.update_many({}, {"$set": {"crashes": 1}})
        admin.endpoints.resume("suspect")

    return publish


def test_after_a_child_crashed_the_next_bad_event_spares_the_worker(
    db, outbox, worker, publish_suspects, tmp_path
):
    publish_suspects("crash", 1)
    wait_for(lambda: count(db.outbox_events, "FAILED") == 1)
    outbox.publish("crash", str(tmp_path), event_id="crash-again")
    outbox.publish("return", str(tmp_path), event_id="innocent")
    wait_for(lambda: not worker.running or count(db.outbox_events, "FAILED") == 2)
    assert worker.running
    assert delivery(db, "crash-again")["reason"] == "crashed"
    wait_for(lambda: delivery(db, "innocent")["status"] == "DONE")
    assert "crashes" not in delivery(db, "innocent")


def test_those_that_wait_for_a_child_obey_a_pause(db, admin, publish_suspects, tmp_path):
    def called():
        return len(list(tmp_path.glob("wait-*")))

    publish_suspects("wait", MAX_CHILDREN + 3)
    wait_for(lambda: called() == MAX_CHILDREN)
    admin.endpoints.pause("suspect")
    wait_for(lambda: count(db.outbox_deliveries, "PENDING") == 3)
    (tmp_path / "go").touch()
    wait_for(lambda: count(db.outbox_deliveries, "DONE") == MAX_CHILDREN)
    assert called() == db.outbox_attempts.count_documents({}) == MAX_CHILDREN

    admin.endpoints.resume("suspect")
    wait_for(lambda: count(db.outbox_deliveries, "DONE") == MAX_CHILDREN + 3)
    assert db.outbox_deliveries.distinct("crashes") == [1]
