"""Documents as the drivers of other languages store them, from the insert to the receiver."""

from uuid import UUID

import pytest
from bson import Binary, Decimal128, Int64, ObjectId

from outbox import NewEvent
from tests.support.publishing import publish_and_spot_duplicates

OID = ObjectId("0123456789abcdef01234567")
TENANTS = [
    (OID, str(OID)),
    (Binary.from_uuid(UUID(int=7)), str(UUID(int=7))),
    (42, "42"),
    (Decimal128("42.0"), "42"),
]


def test_what_node_dotnet_and_go_store_is_delivered(db, add_endpoint, drain, receiver):
    add_endpoint()
    times = [[Int64(639_000_000_000_000_000), 60], {"Ticks": 0, "Offset": 0}, 0, -5, Int64(2**60)]
    stored = {"payload": {"at": 1798212470169.0, "n": [3e9]}, "headers": {"x-order": OID}}
    db.outbox_events.insert_many({"routingKey": "a", "createdAt": at, **stored} for at in times)
    drain()
    sent = [(request.body, request.headers["x-order"]) for request in receiver.requests]
    assert sent == [(b'{"at":1798212470169,"n":[3000000000]}', str(OID))] * len(times)


def test_an_event_without_a_payload_is_not_labelled_json(db, add_endpoint, drain, receiver):
    add_endpoint()
    db.outbox_events.insert_one({"eventId": "bare", "routingKey": "a"})
    db.outbox_events.insert_one({"eventId": "typed", "routingKey": "a", "contentType": "text/csv"})
    drain()
    types = {one.webhook_id: one.headers.get("content-type") for one in receiver.requests}
    assert types == {"bare": None, "typed": "text/csv"}


@pytest.mark.parametrize(("stored", "text"), TENANTS, ids=str)
def test_a_tenants_id_is_its_text(db, admin, outbox, add_endpoint, drain, receiver, stored, text):
    add_endpoint()
    theirs = admin.for_tenant(text)
    theirs.endpoints.add("hook", receiver.url("/theirs"), keys=["#"])
    outbox.publish("a", "of the default tenant", event_id="e")
    drain()
    db.outbox_events.insert_one({"eventId": "e", "routingKey": "a", "tenant": stored})
    assert theirs.status.overview().events.pending.value == 1
    assert [event.tenant for event in theirs.events.list().items] == [text]
    again = [NewEvent("a", event_id="e", tenant=tenant) for tenant in (stored, text)]
    assert publish_and_spot_duplicates(outbox, again) == [True, True]
    drain()
    db.outbox_events.insert_one({"_id": 1, "eventId": "e", "routingKey": "a", "tenant": text})
    drain()

    assert [request.webhook_id for request in receiver.requests] == ["e", f"{text}:e"]
    assert db.outbox_events.find_one({"_id": 1})["lastError"].startswith("duplicate")
    assert theirs.events.get("e").status == "DONE"
