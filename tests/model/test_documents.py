"""What producers store, from the insert to the receiver."""

import json
from datetime import UTC, datetime, timedelta

import bson
import pytest
from bson import Decimal128, Int64, ObjectId, Timestamp
from bson.raw_bson import RawBSONDocument
from pymongo.errors import DuplicateKeyError, PyMongoError
from standardwebhooks import Webhook

from outbox.store import Store
from tests.support.dispatching import SECRET, count, delivery, event, in_turn
from tests.support.waiting import wait_for

RAW = {"eventId": "evt_1", "routingKey": "order.paid", "payload": '{"total": 19.90}'}


@pytest.fixture(autouse=True)
def _hook(add_endpoint):
    add_endpoint()


def test_a_retry_sends_the_same_bytes_and_id_signed_anew(outbox, drain, receiver):
    text = '{"z":1.10, "a":"<&>/","1":1e3}'
    receiver.respond = in_turn(500, 200)
    outbox.publish("order.paid", text, event_id="evt_1")
    drain(finish=True)
    assert [(r.webhook_id, r.body) for r in receiver.requests] == [("evt_1", text.encode())] * 2
    for request in receiver.requests:
        Webhook(SECRET).verify(request.body, dict(request.headers))


def test_unicode_arrives_as_utf8(outbox, drain, receiver, add_endpoint):
    add_endpoint("french", ["facture.réglée"])
    outbox.publish("facture.réglée", {"n": "Größe 😀 数据"})
    drain()
    (request,) = receiver.wait_for(1, path="/french")
    assert request.body == '{"n":"Größe 😀 数据"}'.encode()


def test_big_integers_keep_their_digits(outbox, drain, receiver, mongo_client):
    with mongo_client.start_session() as session, session.start_transaction():
        outbox.publish("a", {"a": 12345678901234567890, "b": 9007199254740993}, session=session)
    drain()
    assert receiver.requests[0].body == b'{"a":12345678901234567890,"b":9007199254740993}'


@pytest.mark.parametrize("raw", [False, True])
def test_keys_with_dots_and_dollars_stay(db, outbox, drain, receiver, raw):
    payload = {"a.b": 1, "$ref": "x", "$date": "$y"}
    if raw:
        db.outbox_events.insert_one(RAW | {"payload": payload})
    else:
        outbox.publish("a", payload)
    drain()
    assert receiver.requests[0].json() == payload


@pytest.mark.parametrize("text", ["$$x", "$5 fee"])
def test_a_receivers_error_text_is_kept(db, outbox, drain, receiver, text):
    receiver.respond = lambda request: (500, {}, text.encode())
    outbox.publish("a", event_id="evt_1")
    drain(max_attempts=1)
    assert db.outbox_attempts.find_one()["response"] == text
    assert text in delivery(db, "evt_1")["lastError"]
    assert text in event(db, "evt_1")["lastError"]


def test_a_raw_document_goes_out_as_plain_json(db, drain, receiver):
    id_ = ObjectId()
    payload = {"id": id_, "sum": Decimal128("19.90"), "n": Int64(2**53 + 1), "list": [None, True]}
    db.outbox_events.insert_one(RAW | {"payload": payload})
    drain()
    expected = {"id": str(id_), "sum": "19.90", "n": 2**53 + 1, "list": [None, True]}
    assert receiver.requests[0].json() == expected


@pytest.mark.parametrize(("stored", "sent"), [({"payload": b"\0\xff"}, b"\0\xff"), ({}, b"")])
def test_binary_and_absent_payloads(db, drain, receiver, stored, sent):
    db.outbox_events.insert_one({"routingKey": "a", **stored})
    drain()
    assert receiver.requests[0].body == sent


@pytest.mark.parametrize(
    "typed",
    [
        {"status": "PENDING"},
        {"status": "pending"},
        {"status": " pEnding "},
        {"status": None},
        {},
        {"notBefore": "2020-01-02T03:04:05Z"},
        {"seq": Timestamp(0, 0), "orderingKey": 7},
        dict.fromkeys(["exchange", "tenant", "contentType", "headers", "orderingKey"]),
        dict.fromkeys(["notBefore", "expiresAt", "createdAt", "seq"]),
        {"_id": "order-1", "origin": "billing", "revision": "b"},
        {"_id": {"shop": 1, "order": [2]}},
    ],
    ids=str,
)
def test_raw_inserts_as_people_type_them(db, drain, receiver, typed):
    db.outbox_events.insert_one(RAW | typed)
    drain()
    assert [(r.webhook_id, r.body) for r in receiver.requests] == [("evt_1", b'{"total": 19.90}')]
    stored = event(db, "evt_1")
    assert stored["status"] == "DONE"
    assert all(stored[name] == typed[name] for name in typed.keys() - {"status", "seq"})


@pytest.mark.parametrize(
    ("given", "webhook_id"),
    [
        ({"eventId": 42}, "42"),
        ({"eventId": 42.0}, "42"),
        ({"eventId": "order.42/é"}, "order%2E42%2F%C3%A9"),
        ({"_id": ObjectId("0" * 24)}, "0" * 24),
        ({"_id": 7, "eventId": None}, "7"),
    ],
)
def test_webhook_ids(db, drain, receiver, given, webhook_id):
    db.outbox_events.insert_one({"routingKey": "a", **given})
    drain()
    assert [request.webhook_id for request in receiver.requests] == [webhook_id]


def test_tenants_share_no_id_and_no_endpoint(admin, outbox, drain, receiver):
    admin.for_tenant("acme").endpoints.add("hook", receiver.url("/acme"), keys=["#"])
    outbox.publish("a", event_id="evt_1")
    outbox.publish("a", event_id="evt_1", tenant="acme")
    drain()
    arrived = {(request.path, request.webhook_id) for request in receiver.requests}
    assert arrived == {("/hook", "evt_1"), ("/acme", "acme:evt_1")}


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({"routing_key": "a"}, "routing_key"),
        ({"routingKey": "a", "headers": 5}, "headers"),
        ({"routingKey": "a", "notBefore": "soon"}, "notBefore"),
        ({"routingKey": "a", "status": "NEW"}, "status"),
        ({"routingKey": "a", "status": "$$x"}, "$$x"),
        ({"routingKey": "a", "tenant": {"id": 1}}, "tenant"),
        ({"routingKey": "a", "eventId": {"id": 1}}, "eventId"),
        ({"routingKey": "a", "payload": {"total": float("nan")}}, "total"),
        ({"routingKey": "a", "payload": "x" * (1024 * 1024 + 1)}, "OUTBOX_MAX_PAYLOAD"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_document_fails_and_the_others_go_on(db, drain, receiver, document, named):
    db.outbox_events.insert_many([{"_id": 1, **document}, dict(RAW)])
    drain()
    stored = db.outbox_events.find_one({"_id": 1})
    assert stored["status"] == "FAILED"
    assert named in stored["lastError"]
    assert [request.webhook_id for request in receiver.requests] == ["evt_1"]


def test_text_that_is_not_utf8_goes_out_byte_for_byte(db, drain, receiver):
    data = bson.encode({"_id": 1, "routingKey": "a", "payload": "caf?"}).replace(b"f?", b"f\xe9")
    db.outbox_events.insert_one(RawBSONDocument(data))
    drain()
    assert receiver.requests[0].body == b"caf\xe9"


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"eventId": 42}, {"eventId": "42"}),
        ({"eventId": "x"}, {"eventId": "x", "tenant": "default"}),
        ({"eventId": "9"}, {"_id": 9}),
    ],
)
def test_events_equal_after_defaults_are_sent_once(db, drain, receiver, first, second, together):
    # The later has the lower `_id`, so only `seq` tells which came first.
    common = {"routingKey": "a", "seq": Timestamp(0, 0)}
    db.outbox_events.insert_one(common | {"_id": 10, "payload": "first"} | first)
    if not together:
        drain()
    db.outbox_events.insert_one(common | {"_id": 9, "payload": "second"} | second)
    db.outbox_events.insert_one(common | {"payload": "other"})
    drain()
    assert sorted(request.body for request in receiver.requests) == [b"first", b"other"]
    later = db.outbox_events.find_one({"_id": 9})
    assert (later["status"], later["lastError"][:9]) == ("FAILED", "duplicate")


def test_a_raw_duplicate_is_refused_also_after_the_first_was_delivered(db, drain):
    db.outbox_events.insert_one(dict(RAW))
    drain()
    with pytest.raises(DuplicateKeyError):
        db.outbox_events.insert_one(dict(RAW))


def test_duplicates_from_before_the_index_do_not_stop_a_worker(db, settings, drain, receiver):
    db.outbox_events.drop()
    db.outbox_events.insert_many([RAW | {"payload": "first"}, RAW | {"payload": "second"}])
    Store(db, settings).prepare()
    drain()
    assert [request.body for request in receiver.requests] == [b"first"]
    assert db.outbox_events.find_one({"status": "FAILED"})["duplicateOf"] == "evt_1"


def test_only_committed_events_arrive_and_once(outbox, drain, receiver, mongo_client):
    tries = []

    def runs_twice(session):
        outbox.publish("a", event_id="retried", session=session)
        tries.append(session)
        if len(tries) == 1:
            raise PyMongoError("conflict", error_labels=["TransientTransactionError"])

    with mongo_client.start_session() as session:
        session.start_transaction()
        outbox.publish("a", event_id="aborted", session=session)
        session.abort_transaction()
        session.with_transaction(runs_twice)
        with session.start_transaction():
            outbox.publish("a", event_id="twice", session=session)
            outbox.publish("a", event_id="twice", session=session)
    drain()
    assert len(tries) == 2
    assert sorted(request.webhook_id for request in receiver.requests) == ["retried", "twice"]


def test_an_event_that_commits_late_is_delivered(outbox, drain, mongo_client):
    with mongo_client.start_session() as session, session.start_transaction():
        outbox.publish("a", event_id="A", session=session)
        outbox.publish("a", event_id="B")
        assert drain().succeeded == ("B",)
    assert drain().succeeded == ("A",)


def test_an_id_that_returns_is_a_new_event(db, drain, receiver):
    for number in range(2):
        db.outbox_events.delete_many({})
        db.outbox_events.insert_one({"_id": 1, "routingKey": "a", "payload": json.dumps(number)})
        drain()
    assert [request.json() for request in receiver.requests] == [0, 1]


def test_a_delayed_event_waits_for_its_time(db, outbox, drain, receiver):
    due = datetime.now(UTC) + timedelta(seconds=1.5)
    outbox.publish("a", event_id="later", not_before=timedelta(hours=1))
    outbox.publish("a", event_id="soon", not_before=due)
    wait_for(lambda: drain().succeeded)
    assert [request.webhook_id for request in receiver.requests] == ["soon"]
    started = db.outbox_attempts.find_one()["startedAt"].replace(tzinfo=UTC)
    assert started >= due - timedelta(milliseconds=1)
    assert count(db.outbox_events, "ROUTED") == 1
