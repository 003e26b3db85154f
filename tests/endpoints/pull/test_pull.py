"""A pull endpoint's consumer in Python. tests/web/test_pull.py has the routes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from standardwebhooks import Webhook

from outbox import Conflict, Forbidden, InvalidInput
from outbox.recovery import MongoRecoveryStore, recover
from tests.cli.conftest import Command
from tests.support.dispatching import SECRET, RecordingPublisher, attempts, delivery, event
from tests.support.waiting import wait_for


@pytest.fixture
def consume(admin):
    def add(**options):
        admin.endpoints.add_pull("app", keys="#", **options)
        return admin.endpoints.consumer("app")

    return add


def ids(messages):
    return [message.event_id for message in messages]


def receipts(messages):
    return [message.receipt for message in messages]


def test_a_key_gives_one_event_at_a_time_and_an_ack_ends_it(consume, outbox, drain, db):
    consumer = consume()
    for name in ("a1", "a2"):
        outbox.publish("order.paid", {"id": name}, event_id=name, ordering_key="a")
    outbox.publish("file.stored", b"\xff\0", event_id="b", headers={"Idempotency-Key": "k"})
    drain()
    first = consumer.receive()
    assert ids(first) == ["a1", "b"]
    assert (first[0].event.json(), first[1].event.body) == ({"id": "a1"}, b"\xff\0")
    assert first[1].headers == {"Idempotency-Key": "k"}
    assert consumer.receive() == []
    assert consumer.ack(receipts(first)).ended == 2
    assert [event(db, name)["status"] for name in ids(first)] == ["DONE", "DONE"]
    assert consumer.ack(receipts(first)).stale == tuple(receipts(first))
    assert ids(consumer.receive()) == ["a2"]


def test_nacks_and_silence_use_up_the_attempts_and_a_replay_renews_them(
    consume, admin, outbox, drain, db, store, settings
):
    consumer = consume(retry_schedule=["1h", "1h"])
    outbox.publish("order.paid", {}, event_id="one")
    drain()
    silent = consumer.receive(visibility="100ms")
    again = consumer.receive(wait=30)
    assert [message.attempt for message in silent + again] == [1, 2]
    assert consumer.ack(receipts(silent)).ended == 0
    consumer.nack(receipts(again), after=0, error="no such order")
    assert ids(consumer.receive(visibility="100ms")) == ["one"]

    def has_failed():  # No consumer asks any more, and no worker must be sent it.
        assert recover(MongoRecoveryStore(store, settings), publisher).error is None
        return delivery(db, "one").get("reason") == "exhausted"

    publisher = RecordingPublisher()
    wait_for(has_failed)
    assert publisher.sent == []
    assert [one["outcome"] for one in attempts(db)] == ["declined"] * 3
    assert "no such order" in attempts(db)[1]["error"]
    drain()
    admin.events.replay("one")
    consumer.nack(receipts(consumer.receive()))
    assert admin.deliveries.list().items[0].waiting == "retry"


def test_racing_consumers_share_the_cap_and_get_no_event_twice(consume, admin, outbox, drain):
    consumer = consume(max_concurrency=7)
    for number in range(30):
        outbox.publish("order.paid", {}, event_id=str(number))
    drain()
    seen = []
    with ThreadPoolExecutor(4) as threads:
        while len(seen) < 30:
            held = [
                m for ms in threads.map(lambda _: consumer.receive(max=5), range(4)) for m in ms
            ]
            assert len(held) <= 7
            seen += ids(held)
            consumer.ack(receipts(held))
    assert sorted(seen) == sorted(map(str, range(30)))


def test_the_rate_a_pause_a_filter_and_a_transform_apply(consume, admin, outbox, drain, db):
    template = '{"half": {{ 10 | divided_by: payload.n }}}'
    consumer = consume(filter={"n": {"$lt": 9}}, transform=template)
    for n in (9, 0, 5, 2, 1):
        outbox.publish("order.paid", {"n": n}, event_id=str(n))
    drain()
    admin.endpoints.pause("app")
    assert consumer.receive() == []
    admin.endpoints.resume("app")
    assert [one.event.json() for one in consumer.receive(max=2)] == [{"half": 2}]
    assert delivery(db, "0")["reason"] == "rejected"
    admin.endpoints.update("app", rate_limit=0.001)
    assert ids(consumer.receive() + consumer.receive()) == ["2"]


def test_tenants_share_each_answer_of_an_endpoint_for_all(admin, outbox, drain):
    everyone = admin.for_tenant("*").endpoints
    everyone.add_pull("all", keys="#")
    for tenant in ["busy"] * 6 + ["quiet"]:
        outbox.publish("order.paid", {}, tenant=tenant)
    drain()
    assert {one.tenant for one in everyone.consumer("all").receive(max=2)} == {"busy", "quiet"}


def test_an_erasure_does_not_wait_for_what_a_consumer_holds(admin, outbox, drain, db):
    acme = admin.for_tenant("acme")
    acme.restricted().endpoints.add_pull("app", keys="#")
    outbox.publish("order.paid", {}, tenant="acme")
    drain()
    assert acme.restricted().endpoints.consumer("app").receive(visibility="1h")
    acme.events.erase_payload(ref=acme.events.list().items[0].ref)
    assert acme.deliveries.list().items[0].reason == "cancelled"
    outbox.publish("order.paid", {}, tenant="acme")
    drain()
    assert acme.restricted().endpoints.consumer("app").receive(visibility="1h")
    everyone = admin.for_tenant("*").endpoints
    everyone.add_pull("all", keys="#")
    outbox.publish("order.paid", {}, tenant="acme")
    drain()
    assert everyone.consumer("all").receive(visibility="1h")
    admin.tenants.erase("acme")
    assert db.outbox_deliveries.count_documents({}) == 0


def test_mistakes_are_refused(consume, admin, add_endpoint):
    consumer = consume()
    for asked in ({"max": 0}, {"wait": "2m"}, {"visibility": 0}):
        with pytest.raises(InvalidInput, match=next(iter(asked))):
            consumer.receive(**asked)
    with pytest.raises(InvalidInput, match="no receipt"):
        consumer.ack(["evt_1"])
    with pytest.raises(InvalidInput, match="url cannot be set"):
        admin.endpoints.update("app", url="https://example.com")
    add_endpoint()
    with pytest.raises(Conflict, match="name a pull endpoint"):
        admin.endpoints.consumer("hook")
    reader = admin.acting_for(admin.tokens.create(scopes=["read"]), "api")
    with pytest.raises(Forbidden):
        reader.endpoints.consumer("app")


def test_a_file_declares_one_and_listen_drains_it(outbox_env, outbox, drain, receiver, tmp_path):
    command, file = Command(outbox_env), tmp_path / "outbox.toml"
    file.write_text('[endpoints.app]\nkind = "pull"\nkeys = ["#"]\ntimeout = "2m"\n')
    runs = [command.json("apply", file)["changes"][0]["action"] for _ in range(2)]
    assert runs == ["create", "unchanged"]
    outbox.publish("order.paid", {"n": 1}, event_id="one")
    drain()
    listened = command("listen", "app", receiver.url(), "--once", "--secret", SECRET)
    assert listened.stdout == "order.paid  one  HTTP 200\n"
    (request,) = receiver.requests
    assert Webhook(SECRET).verify(request.body, dict(request.headers)) == {"n": 1}
