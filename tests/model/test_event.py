import re
from datetime import UTC, datetime
from uuid import UUID

import pytest
from bson import Binary, Code, DatetimeMS, DBRef, Decimal128, Int64, MinKey, ObjectId, Timestamp

from outbox.errors import InvalidEvent, TooLarge
from outbox.model.event import Event, event_ref, is_pending, ordering_key_of, parse_event

OID = ObjectId("0123456789abcdef01234567")
AN_UUID = UUID(int=7)
NOON = datetime(2030, 1, 31, 12, tzinfo=UTC)
TICKS_AT_NOON = 621_355_968 * 10**9 + int(NOON.timestamp()) * 10**7
OPTIONAL = [
    *("payload", "eventId", "exchange", "tenant", "contentType", "headers", "orderingKey"),
    *("notBefore", "expiresAt", "createdAt", "seq"),
]


def parse(**fields):
    return parse_event({"_id": OID, "routingKey": "a.b"} | fields, max_payload=100)


def test_every_field_is_read():
    stored = {
        "eventId": "evt_1",
        "routingKey": "facture.réglée",
        "payload": "a,b",
        "contentType": "text/csv",
        "headers": {"X-A": "é", "x-n": 2.0, "x-yes": True, "x-none": None},
        "tenant": "acme",
        "exchange": "billing",
        "orderingKey": 42,
        "createdAt": NOON.replace(hour=1),
        "notBefore": NOON,
        "expiresAt": NOON.replace(hour=13),
        "seq": Timestamp(1, 1),
    }
    assert parse_event(stored, max_payload=3, attempt=2) == Event(
        event_id="evt_1",
        routing_key="facture.réglée",
        body=b"a,b",
        content_type="text/csv",
        headers={"X-A": "é", "x-n": "2", "x-yes": "true"},
        tenant="acme",
        exchange="billing",
        ordering_key="42",
        created_at=NOON.replace(hour=1),
        not_before=NOON,
        expires_at=NOON.replace(hour=13),
        attempt=2,
    )


@pytest.mark.parametrize("absent", [None, ""])
def test_null_and_empty_text_mean_absent(absent):
    bare = Event(event_id=str(OID), routing_key="a.b", content_type="")
    assert parse(**dict.fromkeys(OPTIONAL, absent)) == parse() == bare


def test_fields_of_the_outbox_and_of_the_application_are_ignored():
    assert parse(status=5, ref=1, lastError=[], note="x", created_at=1, event_id=None) == parse()
    assert parse(eventId="a", event_id="the application's own").event_id == "a"


@pytest.mark.parametrize(
    ("payload", "body", "content_type"),
    [
        ('{"z":1.10, "a":"<&>/","1":1e3}', b'{"z":1.10, "a":"<&>/","1":1e3}', "application/json"),
        ("caf\udce9", b"caf\xe9", "application/json"),
        (Binary(b"\x00\xff", 128), b"\x00\xff", "application/octet-stream"),
        ({"id": OID}, b'{"id":"0123456789abcdef01234567"}', "application/json"),
        ([], b"[]", "application/json"),
        (0, b"0", "application/json"),
        (None, b"", ""),
        (
            [3e9, {"a": -1e16}, 1.05, "1.0", 1e21],
            b'[3000000000,{"a":-10000000000000000},1.05,"1.0",1e+21]',
            "application/json",
        ),
    ],
)
def test_the_body(payload, body, content_type):
    event = parse(payload=payload)
    assert (event.body, type(event.body), event.content_type) == (body, bytes, content_type)


def test_a_content_type_header_stands_in_for_the_field():
    headers = {"Content-Type": "text/xml"}
    assert parse(headers=headers) == parse(contentType="text/xml")
    assert parse(headers=headers, contentType="text/csv") == parse(contentType="text/csv")


@pytest.mark.parametrize(
    "value",
    [
        NOON.replace(tzinfo=None),
        "2030-01-31T12:00:00Z",
        " 2030-01-31 12:00 ",
        "2030-01-31t14:00:00.000000000+02:00",
        NOON.timestamp(),
        Int64(NOON.timestamp() * 1000),
        Int64(NOON.timestamp()) * 10**6,
        Int64(NOON.timestamp()) * 10**9,
        DatetimeMS(NOON),
        [Int64(TICKS_AT_NOON + 2 * 36 * 10**9), 120],
        {"DateTime": NOON, "Ticks": Int64(TICKS_AT_NOON - 36 * 10**9), "Offset": -60},
    ],
)
def test_times_as_people_write_them(value):
    moment = parse(notBefore=value).not_before
    assert (moment, moment.tzinfo) == (NOON, UTC)


def test_times_that_stand_for_unset_and_for_never():
    assert parse(expiresAt="0001-01-01T00:00:00Z").expires_at is None
    assert parse(expiresAt=DatetimeMS(2**63 - 1)).expires_at.year == 9999


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((number, "42") for number in ("42", 42, 42.0, Int64(42), Decimal128("42.0"))),
        (0, "0"),
        (OID, str(OID)),
        (Binary.from_uuid(AN_UUID), str(AN_UUID)),
    ],
)
def test_identifiers_become_text(value, text):
    assert event_ref({"_id": 1, "eventId": value}) == ("default", text)
    assert event_ref({"_id": value, "tenant": "acme"}) == ("acme", text)
    assert ordering_key_of({"orderingKey": value}) == text
    assert event_ref({"_id": 1, "tenant": value}) == (text, "1")


def test_ids_in_headers_become_text():
    headers = {"a": OID, "b": Binary.from_uuid(AN_UUID), "c": Decimal128("1.50")}
    assert parse(headers=headers).headers == {"a": str(OID), "b": str(AN_UUID), "c": "1.50"}


@pytest.mark.parametrize("value", [0, -1, "yesterday", [1, 2], {}, True, float("nan")])
def test_a_creation_time_that_cannot_be_read_is_left_out(value):
    assert parse(createdAt=value) == parse()


def test_only_true_says_that_a_tenant_published_it():
    assert [parse(byTenant=value).by_tenant for value in (True, "no", None)] == [True, False, False]


def test_any_id_can_stand_in_for_the_event_id():
    assert parse(_id={"order": 1}).event_id == '{"order":1}'
    assert parse(_id=1.5).event_id == "1.5"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"routingKey": None}, "routingKey is missing: add one"),
        ({"routingKey": None, "routing_key": "a"}, "routingKey is missing, but there is 'routing_"),
        ({"routingKey": None, "routeKey": "a"}, "routingKey is missing, but there is 'routeKey'"),
        ({"not_before": NOON}, "notBefore is missing, but there is 'not_before'"),
        ({"eventID": "a"}, "eventId is missing, but there is 'eventID'"),
        ({"ordering-key": "a"}, "orderingKey is missing"),
        ({"Payload": "a"}, "payload is missing"),
        ({"routingKey": 5}, "routingKey is of type int"),
        ({"routingKey": "a\udcff"}, "routingKey has invalid Unicode"),
        ({"eventId": "a\r\nb"}, "eventId has a control character"),
        ({"eventId": 1.5}, "eventId is of type float"),
        ({"eventId": 2.0**60}, "eventId is of type float"),
        ({"eventId": True}, "eventId is of type bool"),
        *(
            ({name: Binary(AN_UUID.bytes, 3)}, "set uuidRepresentation=standard")
            for name in ("eventId", "orderingKey", "tenant")
        ),
        ({"payloadErasedAt": NOON}, "its payload was erased"),
        ({"notBefore": [5, 0]}, "notBefore is not a time"),
        ({"orderingKey": ["a"]}, "orderingKey is of type list"),
        ({"tenant": "*"}, "tenant '*' is not a valid name"),
        ({"exchange": 0}, "exchange 0 is not a valid name"),
        ({"contentType": 0}, "contentType is of type int"),
        ({"contentType": "a\nb"}, "contentType has a control character"),
        ({"notBefore": "tomorrow"}, "notBefore is not a time"),
        ({"expiresAt": 60}, "expiresAt is not a time"),
        ({"seq": "1"}, "seq is of type str"),
        ({"payload": {"a": "\udcff"}}, "payload.a is not valid Unicode"),
        ({"headers": 5}, "headers is of type int"),
        ({"headers": {"a b": "c"}}, "headers: 'a b' is not a header name"),
        ({"headers": {"a\n": "c"}}, "is not a header name"),
        ({"headers": {"a": "b\nc"}}, "headers.a has a control character"),
        ({"headers": {"a": ["b"]}}, "headers.a is of type list"),
        ({"headers": {"a": "1", "A": "2"}}, "headers.A is given twice"),
        ({"headers": {"Webhook-Signature": "x"}}, "headers.Webhook-Signature is set by the sender"),
        ({"headers": {"HOST": "x"}}, "headers.HOST is set by the sender"),
    ],
)
def test_a_malformed_document_names_its_field(fields, message):
    with pytest.raises(InvalidEvent, match=re.escape(message)):
        parse(**fields)


@pytest.mark.parametrize(
    ("field", "make", "limit"),
    [
        ("payload", lambda size: "é" + "x" * (size - 2), 100),
        ("eventId", lambda size: "é" + "x" * (size - 2), 255),
        ("routingKey", lambda size: "x" * size, 255),
        ("orderingKey", lambda size: "x" * size, 255),
        ("headers", lambda size: {f"h{n}": "" for n in range(size)}, 64),
        ("headers", lambda size: {"h": "x" * (size - 1)}, 16_384),
    ],
)
def test_limits(field, make, limit):
    parse(**{field: make(limit)})
    with pytest.raises(TooLarge, match=f"{field} .* limit of {limit:,}"):
        parse(**{field: make(limit + 1)})


@pytest.mark.parametrize("field", ["_id", "routingKey", *OPTIONAL])
def test_no_value_raises_anything_but_invalid_event(field):
    values = [
        *(None, "", " ", "\0", "\udcff", "x" * 999, "9999-12-31T23:59:59-23:00", False, -1, 2**63),
        *(float("nan"), float("inf"), Decimal128("sNaN"), Decimal128("1E+6000"), b"", OID, NOON),
        *(Binary(b"a", 4), DatetimeMS(-(2**63)), Timestamp(0, 0), MinKey(), Code(""), Code("f")),
        *([], [[]], {}, {"\udcff": {}}, {"a": float("nan")}, DBRef("a", 1)),
    ]
    for value in values:
        stored = {"_id": OID, "routingKey": "", field: value}
        ref, key = event_ref(stored), ordering_key_of(stored)
        try:
            event = parse_event(stored, max_payload=100)
        except InvalidEvent as error:
            assert field.encode() in str(error).encode()  # noqa: PT017
        else:
            assert ((event.tenant, event.event_id), event.ordering_key) == (ref, key)


def test_is_pending():
    assert all(map(is_pending, [None, "", "PENDING", "pending", " Pending\n"]))
    assert not any(map(is_pending, ["DONE", "new", 0, ["PENDING"]]))


@pytest.mark.parametrize(
    ("tenant", "event_id", "webhook_id"),
    [
        ("default", "evt_1-A", "evt_1-A"),
        ("default", "order.42/é", "order%2E42%2F%C3%A9"),
        ("default", "acme:~%", "acme%3A%7E%25"),
        ("acme", "a b", "acme:a%20b"),
    ],
)
def test_webhook_id(tenant, event_id, webhook_id):
    assert parse(tenant=tenant, eventId=event_id).webhook_id == webhook_id


def test_json_and_repr():
    event = parse(payload='{"card": 4242}', headers={"authorization": "hush"})
    assert (event.json(), parse().json()) == ({"card": 4242}, None)
    assert "4242" not in repr(event)
    assert "hush" not in repr(event)
