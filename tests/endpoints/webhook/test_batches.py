import json
import threading

import pytest
from standardwebhooks import Webhook

from outbox import InvalidInput
from tests.support.dispatching import SECRET, attempts, count, delivery
from tests.support.waiting import wait_for


def publish(outbox, number, payload=None, **options):
    for n in range(number):
        outbox.publish("order.paid", payload or {"n": n}, event_id=str(n), **options)


def ids(request):
    return [one["eventId"] for one in request.json()["events"]]


def test_a_signed_request_holds_events_up_to_the_count_and_the_bytes(
    add_endpoint, admin, outbox, drain, receiver, db
):
    add_endpoint("count", batch={"size": 4, "wait": "1m"}, transform='{"m": {{ payload.n }}}')
    add_endpoint("bytes", batch={"bytes": 1024})
    publish(outbox, 8, headers={"Authorization": "Bearer hunter2"})
    receiver.respond = lambda request: (200, {}, request.body[:600])
    drain()
    by_count, by_bytes = (receiver.wait_for(1, path=path) for path in ("/count", "/bytes"))
    assert [len(ids(request)) for request in by_count] == [4, 4]
    assert max(len(request.body) for request in by_bytes) <= 1024
    assert 1 < len(by_bytes) < 8
    assert len({request.webhook_id for request in by_count}) == 2
    first = Webhook(SECRET).verify(by_count[0].body, dict(by_count[0].headers))["events"][0]
    assert json.loads(first["payload"]) == {"m": int(first["eventId"])}
    assert count(db.outbox_events, "DONE") == 8
    assert len(attempts(db)) == 16
    assert "hunter2" not in str(attempts(db))


@pytest.mark.parametrize("status", [400, 500])
def test_an_event_that_is_always_refused_fails_alone(
    status, add_endpoint, admin, outbox, drain, receiver, db
):
    add_endpoint(batch={"size": 50}, retry_schedule=[])
    publish(outbox, 50)
    receiver.respond = lambda request: status if "7" in ids(request) else 200
    drain(finish=True)
    assert count(db.outbox_deliveries, "DONE") == 49
    assert delivery(db, "7")["reason"] == "exhausted"
    assert len(receiver.requests) < 25
    assert "provenAt" not in db.outbox_endpoints.find_one()  # The circuit never opened.


def test_a_key_keeps_its_order_through_a_failed_batch(add_endpoint, outbox, drain, receiver):
    add_endpoint(batch={"size": 2})
    for name in ("a1", "b1", "a2", "b2"):
        outbox.publish("order.paid", {}, event_id=name, ordering_key=name[0])
    receiver.respond = lambda request: 429 if len(receiver.requests) == 1 else 200
    drain(finish=True)
    batches = [sorted(ids(request)) for request in receiver.requests]
    assert batches == [["a1", "b1"], ["a1", "b1"], ["a2", "b2"]]


def test_the_cap_and_the_rate_count_requests_over_all_workers(
    add_endpoint, admin, outbox, receiver, db, start
):
    add_endpoint("capped", batch={"size": 20, "wait": 0, "bytes": 2048}, max_concurrency=2)
    add_endpoint("slow", batch={"size": 1000, "wait": 0}, rate_limit=0.01)
    publish(outbox, 60)
    go = threading.Event()
    receiver.respond = lambda request: go.wait(60) and 200
    start(workers=2)
    receiver.wait_for(2, path="/capped")
    capped = {"endpoint": admin.endpoints.get("capped").id}
    wait_for(lambda: count_of(db, capped, "CLAIMED") == 40)
    # The rest has not started, so it can still be cancelled.
    waiting = db.outbox_deliveries.find_one(capped | {"status": "CLAIMED", "run": None})
    admin.deliveries.cancel(waiting["_id"])
    go.set()
    wait_for(lambda: count_of(db, capped, "DONE") == 59)
    assert receiver.peak["/capped"] == 2
    assert sum(len(ids(request)) for request in receiver.wait_for(1, path="/capped")) == 59
    assert len(receiver.wait_for(1, path="/slow")) == 1


def count_of(db, endpoint, status):
    return db.outbox_deliveries.count_documents(endpoint | {"status": status})


def test_the_option_has_defaults_and_limits(add_endpoint, admin):
    assert add_endpoint(batch={}).batch == {"size": 100, "wait": "200ms", "bytes": 2**20}
    for wrong in ({"size": 0}, {"size": "9"}, {"wait": "2m"}, {"bytes": 1}):
        with pytest.raises(InvalidInput, match=f"the batch {next(iter(wrong))} must be"):
            admin.endpoints.update("hook", batch=wrong)
    assert admin.endpoints.update("hook", batch=None).batch is None
