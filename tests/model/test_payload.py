import enum
import json
import re
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID

import bson
import pydantic
import pytest
from bson import Binary, Code, DatetimeMS, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId
from hypothesis import given, settings
from hypothesis import strategies as st

from outbox.errors import InvalidEvent, TooLarge
from outbox.model.payload import MAX_DEPTH, to_json

OID = ObjectId("0123456789abcdef01234567")
AN_UUID = UUID("12345678-1234-5678-1234-567812345678")
AS_WORKERS_READ = bson.CodecOptions(
    tz_aware=True, datetime_conversion=bson.DatetimeConversion.DATETIME_AUTO
)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    sku: str
    price: Decimal


class Order(pydantic.BaseModel):
    id: UUID
    at: datetime
    lines: list[Line]
    url: pydantic.HttpUrl
    card: pydantic.SecretStr


LINE = Line("a", Decimal("1.10"))
BSON_VALUES = [
    (OID, '"0123456789abcdef01234567"'),
    (Int64(9007199254740993), "9007199254740993"),
    (1.5, "1.5"),
    (Decimal128("19.90"), '"19.90"'),
    (Binary.from_uuid(AN_UUID), f'"{AN_UUID}"'),
    (b"\x00\xff", '"AP8="'),
    (Binary(b"\x00\xff", 128), '"AP8="'),
    (datetime(2030, 1, 2, 3, 4, 5), '"2030-01-02T03:04:05.000Z"'),  # noqa: DTZ001
    (datetime(2030, 1, 2, 3, tzinfo=timezone(timedelta(hours=2))), '"2030-01-02T01:00:00.000Z"'),
    (DatetimeMS(1500), '"1970-01-01T00:00:01.500Z"'),
    (DatetimeMS(2**60), str(2**60)),
    (bson.Timestamp(5, 6), '{"t":5,"i":6}'),
    (bson.Regex("^a", "im"), '{"pattern":"^a","options":"im"}'),
    (re.compile("^a"), '{"pattern":"^a","options":"u"}'),
    (Code("f()"), '"f()"'),
    (DBRef("orders", OID, "shop", n=1), f'{{"$ref":"orders","$id":"{OID}","$db":"shop","n":1}}'),
    ([MinKey(), MaxKey()], '[{"$minKey":1},{"$maxKey":1}]'),
    ({"z": None, "a.b": True, "$ref": 1, "$date": 2}, '{"z":null,"a.b":true,"$ref":1,"$date":2}'),
    ("Größe 😀 数据 <&>/", '"Größe 😀 数据 <&>/"'),
]
PYTHON_VALUES = [
    (12345678901234567890, "12345678901234567890"),
    (Decimal("0.10"), '"0.10"'),
    (AN_UUID, f'"{AN_UUID}"'),
    (datetime(2030, 1, 2, 0, 0, 0, 7, UTC), '"2030-01-02T00:00:00.000007Z"'),
    ((date(2030, 1, 2), time(3, 4), timedelta(minutes=1)), '["2030-01-02","03:04:00",60.0]'),
    (Colour.RED, '"red"'),
    ({"b", "c", "a"}, '["a","b","c"]'),
    (MappingProxyType({1: deque([bytearray(b"a")])}), '{"1":["YQ=="]}'),
    (LINE, '{"sku":"a","price":"1.10"}'),
    (
        Order(id=AN_UUID, at="2030-01-02", lines=[LINE], url="http://a.test", card="42"),
        f'{{"id":"{AN_UUID}","at":"2030-01-02T00:00:00.000Z",'
        '"lines":[{"sku":"a","price":"1.10"}],'
        '"url":"http://a.test/","card":"**********"}',
    ),
]


@pytest.mark.parametrize(("value", "text"), BSON_VALUES + PYTHON_VALUES)
def test_the_documented_mapping(value, text):
    assert to_json([value]) == f"[{text}]".encode()


@pytest.mark.parametrize(("value", "text"), BSON_VALUES)
def test_a_stored_value_maps_as_the_published_one_does(value, text):
    stored = bson.decode(bson.encode({"v": value}), AS_WORKERS_READ)
    assert to_json(stored) == f'{{"v":{text}}}'.encode()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, {"b": float("nan")}]}, "payload.a[1].b is NaN"),
        ({"a b": Decimal128("Infinity")}, "payload['a b'] is NaN or infinite"),
        ([Line("a", Decimal("NaN"))], "payload[0].price is NaN"),
        ({"name": "a\ud800"}, "payload.name is not valid Unicode"),
        ({"\udcff": 1}, "the key of payload['\\udcff'] is not valid Unicode"),
        ({"a": {(1, 2): 3}}, "payload.a[(1, 2)] has a key of type tuple"),
        ({"a": object()}, "payload.a is of type object"),
        ({"a": Line}, "payload.a is of type type"),
        ({"n": [10**5000]}, "payload.n[0] has too many digits"),
        ({"at": datetime.max.replace(tzinfo=timezone.min)}, "payload.at is outside the years"),
    ],
)
def test_an_error_names_the_field(value, message):
    with pytest.raises(InvalidEvent, match=re.escape(message)):
        to_json(value)


def test_a_cycle_is_refused_but_a_shared_value_is_not():
    shared = {"n": 1}
    assert to_json([shared, shared]) == b'[{"n":1},{"n":1}]'
    shared["lines"] = [Line("a", shared)]
    with pytest.raises(InvalidEvent, match=r"payload\.lines\[0\]\.price refers back"):
        to_json(shared)


def nested(depth):
    value = '\\"[{\\'
    for level in range(depth):
        value = [value, "]"] if level % 2 else {"}": value}
    return value


def test_depth_is_limited_and_width_is_not():
    for value in (nested(MAX_DEPTH), [nested(3)] * 1000):
        assert json.loads(to_json(value)) == value
    for depth in (MAX_DEPTH + 1, 5000):
        with pytest.raises(TooLarge, match=f"limit of {MAX_DEPTH}"):
            to_json(nested(depth))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    )
)
def test_plain_data_comes_back_equal(value):
    assert json.loads(to_json([value] * 101)) == [value] * 101
