import time
import uuid

import pytest
from pymongo import MongoClient

from tests.faults.support import assert_no_flood, holding
from tests.support.waiting import wait_for


@pytest.fixture
def mongo_url(own_mongo):
    return f"{own_mongo.url}/test_{uuid.uuid4().hex[:12]}"


def test_workers_outlive_a_database_that_is_away_for_longer_than_every_lease(
    site, own_mongo, receiver
):
    limits = {"lease_time": 3, "claim_timeout": 5, "request_timeout": 4.9, "mongo_timeout": 2}
    workers = site.start(workers=2, max_attempts=1, **limits)
    with holding(receiver):
        site.publish(100)
        receiver.wait_for(50)
        own_mongo.kill()
    time.sleep(6)
    own_mongo.start()

    site.publish(10)
    site.wait_until_done()

    for worker in workers:
        assert worker.running
        assert_no_flood(worker, outages=1)
    assert {request.webhook_id for request in receiver.requests} == set(site.published)
    interrupted = site.db.outbox_attempts.count_documents({"interrupted": True})
    assert len(receiver.requests) - len(site.published) <= interrupted
    assert site.count(failures={"$gt": 0}) == 0


def test_a_change_stream_that_fails_or_ends_is_reopened_without_spinning(site, own_mongo):
    [worker] = site.start(lease_time=300)  # Each new term would log the failure again.
    with MongoClient(own_mongo.url) as client:

        def is_watching():
            query = {"cursor.originatingCommand.pipeline.0.$changeStream": {"$exists": True}}
            stages = [{"$currentOp": {"idleCursors": True}}, {"$match": query}]
            return bool(list(client.admin.aggregate(stages)))

        def fail_streams(mode):
            data = {"failCommands": ["getMore"], "errorCode": 280}  # ChangeStreamFatalError
            return client.admin.command("configureFailPoint", "failCommand", mode=mode, data=data)

        wait_for(is_watching)
        fail_streams("alwaysOn")
        began = time.monotonic()
        worker.wait_for_log("cannot watch for new events")
        site.publish(10)
        site.wait_until_done()
        time.sleep(1)
        tries = fail_streams("off")["count"]
        assert 1 <= tries <= 7 + (time.monotonic() - began) / 5
        assert worker.log.count("cannot watch for new events") == 1
        worker.wait_for_log("can watch for new events")

        site.db.outbox_events.drop()
        site.db.outbox_events.insert_one({"eventId": "after", "routingKey": "a"})

        wait_for(lambda: site.db.outbox_events.find_one({"status": "DONE"}))
        wait_for(is_watching)
    assert "queue" in site.db.outbox_events.index_information()
    assert [request.webhook_id for request in site.receiver.requests].count("after") == 1
    assert "Traceback" not in worker.log


def test_a_dead_workers_open_transaction_does_not_hold_up_its_successor(site, stack, own_mongo):
    own_mongo.command("setParameter", transactionLifetimeLimitSeconds=3600)
    site.db.accounts.insert_one({"_id": "main", "balance": 0})
    [first] = site.start(
        handlers="tests.faults.hanging", claim_timeout=5, request_timeout=4.9, lease_time=3
    )
    site.publish(1)
    wait_for(site.db.marks.find_one)

    first.kill()
    stack.worker()

    site.wait_until_done()
    assert site.db.accounts.find_one()["balance"] == 1
