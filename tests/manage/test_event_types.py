import pytest

from outbox import Forbidden, InvalidEvent, InvalidInput, NotFound
from outbox.manage import event_types
from tests.manage.helpers import everything

SCHEMA = {
    "properties": {"total": {"$ref": "#/$defs/money"}},
    "required": ["total"],
    "$defs": {"money": {"type": "string"}},
}


def test_one_catalogue_serves_every_tenant(admin):
    new = admin.event_types.put("order.paid", "An order was paid.", {"total": "1.00"}, SCHEMA)
    admin.event_types.put("a.b")
    tenant = admin.for_tenant("acme").restricted()
    assert tenant.event_types.get("order.paid") == new
    assert (new.example, new.schema) == ({"total": "1.00"}, SCHEMA)
    listed = everything(tenant.event_types.list, limit=1)
    assert [one.routing_key for one in listed] == ["a.b", "order.paid"]
    with pytest.raises(Forbidden):
        tenant.event_types.delete("a.b")
    admin.event_types.delete("a.b")
    with pytest.raises(NotFound):
        admin.event_types.delete("a.b")


def test_a_repeat_tells_routing_of_a_type_that_a_crash_left_untold(admin, store, monkeypatch):
    before = store.routes.versions(["acme"])
    with monkeypatch.context() as patch:
        patch.setattr(type(store.routes), "changed", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            admin.event_types.put("order.paid")
    admin.event_types.put("order.paid")
    assert store.routes.versions(["acme"]) != before


def test_a_body_is_checked_against_its_types_schema(admin):
    admin.event_types.put("order.paid", schema=SCHEMA)
    admin.event_types.check("order.paid", b'{"total": "1"}')
    admin.event_types.check("not.catalogued", b"anything")
    for body, words in ((b'{"total": 1}', r"\$\.total"), (b"\xff", "not JSON")):
        with pytest.raises(InvalidEvent, match=words):
            admin.event_types.check("order.paid", body)


def test_a_bad_type_is_refused_with_its_cause(admin, receiver, monkeypatch):
    cases = [
        ({"routing_key": "order.*"}, "wildcard"),
        ({"routing_key": ""}, "one routing key"),
        ({"description": "x" * 2001}, "2,000"),
        ({"example": "x" * 70_000}, "65,536"),
        ({"schema": {"type": "thing"}}, "not a JSON Schema"),
        ({"schema": {"$schema": []}}, "not a JSON Schema"),
        ({"schema": SCHEMA, "example": {}}, "the example does not fit"),
        ({"schema": {"$ref": receiver.url()}, "example": {}}, "outside"),
        ({"schema": {"$ref": "#"}, "example": {}}, "circle"),
    ]
    for arguments, words in cases:
        with pytest.raises(InvalidInput, match=words):
            admin.event_types.put(**{"routing_key": "k"} | arguments)
    assert not receiver.requests
    assert not admin.event_types.list().items
    monkeypatch.setattr(event_types, "MAX_EVENT_TYPES", 1)
    admin.event_types.put("first")
    admin.event_types.put("first", "Replacing one needs no room.")
    with pytest.raises(InvalidInput, match="limit"):
        admin.event_types.put("second")
