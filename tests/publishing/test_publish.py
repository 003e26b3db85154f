import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from bson import ObjectId, Timestamp

from outbox import InvalidEvent, NewEvent, Outbox
from outbox.errors import TooLarge
from outbox.model.event import event_ref
from outbox.publishing import MAX_BATCH
from tests.support.publishing import publish_and_spot_duplicates

NOON = datetime(2030, 1, 31, 12, tzinfo=UTC)
CYCLE = {}
CYCLE["again"] = CYCLE


def test_the_smallest_event(outbox, events):
    event_id = outbox.publish("order.paid")
    document = events.find_one()
    assert document.pop("seq") > Timestamp(0, 0)
    assert isinstance(document.pop("createdAt"), datetime)
    assert document == {
        "_id": ObjectId(event_id),
        "eventId": event_id,
        "tenant": "default",
        "routingKey": "order.paid",
        "status": "PENDING",
    }


@pytest.mark.parametrize("ordering_key", [None, "$key"])
def test_every_argument_is_stored_as_it_is(outbox, stored, transaction, ordering_key):
    outbox.publish(
        "$facture.réglée",
        "$$x",
        session=transaction,
        event_id="$order.42/é",
        ordering_key=ordering_key,
        exchange="billing",
        tenant="acme",
        headers={"$a.b": "$5 fee"},
        content_type="text/plain",
        not_before=NOON.replace(tzinfo=None),
        expires_at=NOON + timedelta(days=1),
    )
    transaction.commit_transaction()
    [event] = stored()
    assert (event.routing_key, event.body) == ("$facture.réglée", b"$$x")
    assert (event.event_id, event.ordering_key) == ("$order.42/é", ordering_key)
    assert (event.exchange, event.tenant) == ("billing", "acme")
    assert (event.headers, event.content_type) == ({"$a.b": "$5 fee"}, "text/plain")
    assert (event.not_before, event.expires_at) == (NOON, NOON + timedelta(days=1))


def test_a_timedelta_counts_from_now(outbox, stored):
    outbox.publish("k", not_before=timedelta(minutes=1), expires_at=timedelta(hours=1))
    [event] = stored()
    assert event.not_before - event.created_at == timedelta(minutes=1)
    assert event.expires_at - event.created_at == timedelta(hours=1)


def test_bodies_are_serialised_once(outbox, events, transaction):
    cases = [
        ('{"z":1.10, "a":"<&>/","1":1e3}', '{"z":1.10, "a":"<&>/","1":1e3}'),
        ({"n": "Größe 😀 数据"}, '{"n":"Größe 😀 数据"}'),
        (
            {"a": 12345678901234567890, "b": 9007199254740993},
            '{"a":12345678901234567890,"b":9007199254740993}',
        ),
        ({"a.b": 1, "$ref": 2, "$date": 3}, '{"a.b":1,"$ref":2,"$date":3}'),
        ([Decimal("19.90"), NOON], '["19.90","2030-01-31T12:00:00.000Z"]'),
        (bytearray(b"\x00\xff"), b"\x00\xff"),
        ("a\0b", "a\0b"),
        ({}, "{}"),
    ]
    for number, (payload, _) in enumerate(cases):
        outbox.publish("k", payload, session=transaction, event_id=number)
    transaction.commit_transaction()
    assert [found["payload"] for found in events.find(sort=["_id"])] == [body for _, body in cases]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"payload": {"total": float("nan")}}, "payload.total is NaN"),
        ({"payload": {"name": "\ud800"}}, "payload.name is not valid Unicode"),
        ({"payload": "\udce9"}, "payload is not valid Unicode"),
        ({"payload": CYCLE}, "payload.again refers back"),
        ({"payload": b"x" * (2**20 + 1)}, "limit of 1,048,576"),
        ({"routing_key": None}, "routing_key is of type NoneType"),
        ({"event_id": ""}, "event_id is empty"),
        ({"event_id": {"$ne": None}}, "event_id is of type dict"),
        ({"tenant": ""}, "tenant is empty"),
        ({"exchange": "a b"}, "exchange 'a b' is not a valid name"),
        ({"headers": {"webhook-id": "x"}}, "headers.webhook-id is set by the sender"),
        ({"not_before": 60}, "not_before is a bare number"),
        ({"expires_at": timedelta.max}, "expires_at is outside the years"),
        ({"not_before": NOON, "expires_at": NOON}, "expires_at is not after not_before"),
    ],
)
def test_a_bad_event_sends_nothing_to_the_server(offline_db, arguments, message):
    with pytest.raises(InvalidEvent, match=re.escape(message)):
        Outbox(offline_db).publish(**{"routing_key": "k"} | arguments)


def test_a_batch_is_checked_whole_before_any_write(outbox, events):
    good = NewEvent("k", b"x" * 2**20)
    with pytest.raises(InvalidEvent, match=r"events\[1\]: payload\[0\] is NaN"):
        outbox.publish_many([good, NewEvent("k", [float("nan")])])
    with pytest.raises(InvalidEvent, match=r"events\[1\] is of type dict"):
        outbox.publish_many([good, {"routing_key": "k"}])
    with pytest.raises(InvalidEvent, match="give a list"):
        outbox.publish_many(good)
    with pytest.raises(TooLarge, match="limit of 1,000 events"):
        outbox.publish_many(NewEvent("k") for _ in range(MAX_BATCH + 1))
    with pytest.raises(TooLarge, match="limit of 16,777,216 bytes"):
        outbox.publish_many([good] * 17)
    assert outbox.publish_many([]) == []
    assert events.count_documents({}) == 0


def test_duplicates_tell_new_from_duplicate(outbox, db, events):
    outbox.publish("k", event_id="old")
    batch = [NewEvent("k", event_id=name) for name in ("a", "old", "a", None, 7)]
    duplicates = publish_and_spot_duplicates(outbox, batch)
    assert duplicates == [False, True, True, False, False]
    assert outbox.publish_many(batch)[-1] == "7"
    assert not publish_and_spot_duplicates(Outbox(db, tenant="acme"), batch)[1]
    assert not publish_and_spot_duplicates(outbox, [NewEvent("k")])[0]


def test_the_dedupe_look_up_uses_the_index(watched):
    db, sent = watched
    Outbox(db).publish("k", event_id="a")
    plan = db.command("explain", {"find": "outbox_events", "filter": sent[-1]["updates"][0]["q"]})
    assert "'indexName': 'event_id'" in str(plan["queryPlanner"]["winningPlan"])


def test_event_ref_agrees_with_the_server(events):
    events.insert_many([{"_id": value} for value in ("é", -7, 2**62, 42.0, ObjectId())])
    for document in events.aggregate([{"$set": {"text": {"$toString": "$_id"}}}]):
        assert event_ref(document) == ("default", document["text"])
