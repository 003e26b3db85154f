import json
from datetime import UTC, datetime
from uuid import UUID

import bson
import pytest
from bson import Binary, DatetimeMS, Decimal128, ObjectId
from bson.raw_bson import RawBSONDocument
from pymongo.collection import Collection

from outbox import Conflict, InvalidInput, NotFound
from outbox.migration.events import correct_tenants
from tests.manage.helpers import everything, only

AN_ID = ObjectId("0123456789abcdef01234567")
A_UUID = UUID(int=7)


@pytest.mark.parametrize("claimed", [False, True])
def test_every_stored_event_can_be_listed_and_viewed(admin, db, drain, claimed):
    ids = [1, 2.5, "a/b", AN_ID, Binary.from_uuid(A_UUID), {"a": 1}, True, None, Decimal128("9.5")]
    documents = [
        {"_id": id_, "routingKey": "k"} for id_ in [*ids, datetime(2020, 1, 1, tzinfo=UTC)]
    ]
    documents += [
        {"routing_key": "k", "status": "pending"},
        {"routingKey": ["a", "b"], "orderingKey": {"x": 1}, "headers": 5, "status": ""},
        {"routingKey": 5, "eventId": 1.5, "payload": {"n": float("nan")}, "outbox": "mine"},
        {"routingKey": "k", "notBefore": "soon", "createdAt": DatetimeMS(2**62), "seq": "x"},
        RawBSONDocument(
            bson.encode({"routingKey": "zz", "payload": "zz"}).replace(b"zz", b"\xff.")
        ),
    ]
    admin.events.list()
    db.outbox_events.insert_many(documents)
    if claimed:
        drain()
    listed = everything(admin.events.list, limit=2, notices=False)
    assert len({event.ref for event in listed}) == len(listed) == len(documents)
    for event in listed:
        shown = admin.events.get(ref=event.ref).as_json()
        assert json.loads(json.dumps(shown, ensure_ascii=False).encode())["ref"] == event.ref
        assert (event.received_at is not None) == claimed
    for event_id in ("1", "a/b", str(AN_ID), str(A_UUID)):
        assert admin.events.get(event_id).event_id == event_id


def test_an_id_that_is_not_utf8_stops_neither_an_export_nor_an_erasure(admin, db):
    admin.for_tenant("acme").events.publish("k")
    odd = bson.encode({"_id": "zz", "tenant": "acme", "routingKey": "k"}).replace(b"zz", b"\xff.")
    db.outbox_events.insert_one(RawBSONDocument(odd))
    *_, end = admin.tenants.export("acme")
    assert end["data"]["event"] == 2
    assert admin.tenants.erase("acme").events == 2
    assert db.outbox_events.count_documents({}) == 0


def test_a_duplicate_is_found_beside_the_event_that_holds_the_id(admin, db, drain):
    admin.events.publish("first", event_id="42", ordering_key=7)
    drain()
    db.outbox_events.insert_one({"eventId": 42, "routingKey": "second", "orderingKey": 7})
    assert [one.status for one in admin.events.list(event_id=42)] == ["UNROUTED", "PENDING"]
    drain()
    first, second = everything(admin.restricted().events.list, event_id="42", limit=1)
    assert (first.routing_key, second.status) == ("first", "FAILED")
    assert "duplicate" in second.last_error
    assert admin.events.get("42").ref == first.ref
    assert len(admin.events.list(ordering_key="7").items) == 2
    with pytest.raises(Conflict, match="mended"):
        admin.events.replay(ref=second.ref)


def test_an_event_with_a_malformed_tenant_is_shown_to_no_named_tenant(admin, db):
    db.outbox_events.insert_one({"eventId": "e", "routingKey": "k", "tenant": ["acme", "zeta"]})
    assert not admin.for_tenant("acme").events.list().items
    with pytest.raises(NotFound):
        admin.for_tenant("acme").events.get("e")
    assert only(admin.for_tenant("*").events.list()).event_id == "e"


def test_the_body_is_shown_as_it_is_sent(admin):
    headers = {"Authorization": "Basic hunter2", "x-shop": "berlin"}
    admin.events.publish("k", '{"n": 1.10}', event_id="text", headers=headers)
    admin.events.publish("k", b"\x00\xff", event_id="binary")
    text, binary = admin.events.get("text"), admin.events.get("binary")
    assert (text.payload, text.headers) == ('{"n": 1.10}', headers | {"Authorization": "***"})
    assert (binary.payload, binary.payload_base64, binary.size) == (None, "AP8=", 2)


@pytest.mark.parametrize(
    "wrong",
    [{"cursor": "junk"}, {"cursor": "é"}, {"limit": 0}, {"status": "LOST"}, {"since": "soon"}],
)
def test_a_bad_filter_is_refused(admin, wrong):
    for listing in (admin.events.list, admin.deliveries.list):
        with pytest.raises(InvalidInput, match=next(iter(wrong))):
            listing(**wrong)


@pytest.mark.parametrize("reads", [2, 3, 4])
def test_an_event_that_is_claimed_during_a_search_is_found_once(admin, drain, monkeypatch, reads):
    find, left = Collection.find, [0]

    def claim_in_between(collection, *arguments, **options):
        left[0] -= 1
        if left[0] == 0:
            drain()
        return find(collection, *arguments, **options)

    monkeypatch.setattr(Collection, "find", claim_in_between)
    for key, wanted in (("a", {"event_id": "a"}), ("b", {"routing_key": "b"})):
        left[0] = 0
        admin.events.publish(key, event_id=key)
        left[0] = reads
        assert only(admin.events.list(**wanted)).event_id == key


@pytest.mark.parametrize("stored_by", ["this release", "format 1"])
def test_a_malformed_event_stays_with_a_tenant_that_is_not_text(admin, store, db, drain, stored_by):
    tenants = [Binary.from_uuid(A_UUID), ["acme"]]
    db.outbox_events.insert_many([{"tenant": one, "payload": "hush"} for one in tenants])
    drain()
    if stored_by == "format 1":
        db.outbox_events.update_many({"payload": "hush"}, {"$set": {"outbox.tenant": "default"}})
        correct_tenants(store)
    assert not everything(admin.events.list, status="FAILED")
    assert len(everything(admin.for_tenant("*").events.list, status="FAILED")) == 2
    assert only(admin.for_tenant(str(A_UUID)).events.list(status="FAILED"))
    admin.tenants.erase(str(A_UUID))
    assert db.outbox_events.count_documents({"payload": "hush"}) == 1
