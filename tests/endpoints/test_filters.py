"""Filters, against the verdicts of a real MongoDB."""

import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from bson import DBRef, Decimal128, ObjectId, json_util

from outbox.endpoints import checks
from outbox.endpoints.filters import Budget, OverBudget, passed_over
from outbox.errors import InvalidInput
from outbox.model.endpoint import Endpoint
from outbox.model.payload import to_json

SCALARS = [None, True, False, 0, 1, 1.0, -1.5, 2, 2**53 + 1, 2.0**53, "", "a", "B", "01", "é", "😀"]
NAMES = ["a", "a", "b", "0", "1"]
COMPARISONS = ["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]


def with_filter(query):
    return Endpoint("id", "default", "a", "webhook", options={"filter": json.dumps(query)})


def matches(query, body):
    return not passed_over(body, [with_filter(checks.filter_(query))])


class Generator(random.Random):
    def value(self, depth):
        roll = self.random() if depth else 1
        if roll < 0.3:
            return [self.value(depth - 1) for _ in range(self.randrange(4))]
        return self.document(depth - 1) if roll < 0.6 else self.choice(SCALARS)

    def document(self, depth):
        return {self.choice(NAMES): self.value(depth) for _ in range(self.randrange(4))}

    def operators(self, depth):
        return dict(self.operator(depth) for _ in range(self.choice([1, 1, 2])))

    def operator(self, depth):
        nested = ["$not", "$elemMatch", "$elemMatch"] if depth else []
        name = self.choice([*COMPARISONS, "$in", "$nin", "$exists", *nested])
        if name in ("$in", "$nin"):
            return name, [self.value(self.randrange(2)) for _ in range(self.randrange(4))]
        if name == "$exists":
            return name, self.random() < 0.5
        if name == "$elemMatch" and self.random() < 0.5:
            return name, self.query(depth - 1)
        if name in nested:
            return name, self.operators(depth - 1)
        return name, self.value(self.choice([0, 0, 1, 2]))

    def query(self, depth):
        if depth and self.random() < 0.2:
            clauses = [self.query(depth - 1) for _ in range(self.randint(1, 2))]
            return {self.choice(["$and", "$or", "$nor"]): clauses}
        path = ".".join(self.choices(NAMES, k=self.choice([1, 1, 2, 2, 3])))
        return {path: self.operators(depth) if self.random() < 0.85 else self.value(1)}


@pytest.mark.parametrize(
    ("seed", "filters"), [(1, 800), pytest.param(2, 15_000, marks=pytest.mark.compat)]
)
def test_filters_match_what_mongodb_matches(db, seed, filters):
    generate = Generator(seed)
    documents = [generate.document(4) for _ in range(200)]
    bodies = [json.dumps(document).encode() for document in documents]
    db.bodies.insert_many({"_id": number} | one for number, one in enumerate(documents))
    differences, telling = [], 0
    for _ in range(filters):
        query = generate.query(2)
        endpoints = [with_filter(query)]
        ours = {n for n, body in enumerate(bodies) if not passed_over(body, endpoints)}
        theirs = {row["_id"] for row in db.bodies.find(query, ["_id"], batch_size=201)}
        differences += [(query, documents[n], n in theirs) for n in sorted(ours ^ theirs)[:1]]
        telling += 0 < len(theirs) < len(documents)
    assert not differences, (
        f"{len(differences)}: {sorted(differences, key=lambda d: len(str(d)))[:8]}"
    )
    assert telling > filters / 3  # the generator makes filters that tell documents apart


@pytest.mark.parametrize("body", [b"", b"text", b"\xff\0", b'{"a": NaN}', b"[" * 100_000], ids=len)
def test_a_body_that_is_not_json_matches_no_filter(body):
    assert not matches({"a": {"$ne": 1}}, body)


def test_json_that_is_not_an_object_has_no_fields():
    assert matches({"0": {"$exists": False}}, b"[1]")
    assert matches({"a": 1}, '\ufeff{"a": 1}'.encode())


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ('{"a": 1}', "JSON object"),
        ({"a": float("nan")}, "NaN"),
        ({"a": {"$regex": "x"}}, r"\$regex.*use \$eq"),
        ({"$where": "x"}, r"\$where"),
        ({"a": {"$gt": 1, "b": 2}}, "'b' where an operator"),
        ({"$or": []}, "one or more"),
        ({"$or": [1]}, "needs an object"),
        ({"a": {"$in": 1}}, "list of values"),
        ({"a": {"$not": 1}}, "takes operators"),
        ({"a": {"$exists": "yes"}}, "true or false"),
        ({str(number): 1 for number in range(65)}, "64 conditions"),
        ({"a": "x" * 9000}, "8,192"),
        ({"a": {"$in": []}}, "never match"),
        ({"a": {"$gt": None}}, "never match"),
        ({"a": {"b": {"$gt": 1}}}, "by its path"),
        ({"a": {"$gte": {"$date": "yesterday"}}}, "never match"),
        ({"a": {"$oid": "123"}}, "never match"),
        ({"a": {"$in": [{"$numberDecimal": "NaN"}]}}, "never match"),
        ({"a": {"$elemMatch": {"b": {"$eq": {"$binary": {"base64": ""}}}}}}, "never match"),
        ({"a": [{"$date": 0}]}, "by its path"),
        ({"a": object()}, "plain values"),
        ({"a." * 40: 1}, "32 parts"),
        ({"a": json.loads("[" * 25 + "]" * 25)}, "20 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_filter_is_refused_with_its_fault(query, said):
    with pytest.raises(InvalidInput, match=said):
        checks.filter_(query)


def test_a_slow_filter_stops_at_the_budget_and_gives_the_exact_answer_without_one():
    slow = [with_filter({"$or": [{"items.n": -number} for number in range(1, 9)]})]
    body = json.dumps({"items": [{"n": 0}] * 5000}).encode()
    with pytest.raises(OverBudget):
        passed_over(body, slow, Budget())
    assert passed_over(body, slow) == ["id"]
    budget = Budget()
    for _ in range(500):
        assert passed_over(b'{"items": {"n": -1}, "a": "%s"}' % (b"x" * 1000), slow, budget) == []


ID, KEY = ObjectId("65a1b2c3d4e5f60718293a4b"), UUID("8f14e45f-ceea-467f-a0e6-7d1b2c3d4e5f")
THREE = datetime(2027, 1, 15, 3, tzinfo=UTC)


@pytest.mark.parametrize(
    ("condition", "matching", "other"),
    [
        ({"$gte": 100}, Decimal("150.00"), Decimal("99.99")),
        ({"$lt": 0}, Decimal128("-1E-7"), "free"),
        ({"$gte": "100.00"}, Decimal("1E+3"), Decimal("99.00")),
        ({"$lte": 19.9}, Decimal("19.90"), Decimal("19.900000000000000001")),
        ({"$gt": Decimal("0.1")}, 0.11, 0.1),
        ({"$in": [150, "a"]}, Decimal("150.00"), "0150"),
        ({"$ne": 0}, Decimal("0.01"), Decimal("0.00")),
        ({"$elemMatch": {"$gt": 9, "$lt": 11}}, [Decimal(10)], [Decimal(2), Decimal(20)]),
        ({"$numberDecimal": "1.5"}, Decimal("1.50"), Decimal("1.51")),
        ({"$gt": {"$numberLong": "9007199254740992"}}, 2**53 + 1, 2**53),
        ("1.1", "1.1", "1.10"),
        ({"$gte": "2027-01-15T09:00:00+09:00"}, THREE, "2027-01-15T08:59:59+09:00"),
        ({"$gt": "2027-01-15T03:00:00Z"}, THREE.replace(microsecond=1), THREE),
        ({"$in": ["2027-01-15 12:00+09:00"]}, THREE, THREE.replace(hour=12)),
        ({"$lt": "2027-01-15"}, "2027-01-15T08:00:00+09:00", THREE),
        ({"$lt": THREE}, date(2027, 1, 15), date(2027, 1, 16)),
        ({"$date": "2027-01-15T03:00:00Z"}, THREE, "soon"),
        ({"$gte": {"$date": {"$numberLong": "1799982000000"}}}, THREE, THREE.replace(hour=2)),
        ({"$oid": str(ID).upper()}, ID, ObjectId()),
        ({"$nin": [{"$oid": str(ID)}]}, ObjectId(), ID),
        (ID, ID, None),
        ({"$uuid": KEY.hex}, KEY, UUID(int=1)),
        (DBRef("orders", ID), DBRef("orders", ID), DBRef("users", ID)),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, dict | str) else "",
)
def test_decimals_times_and_ids_compare_by_value(condition, matching, other):
    verdicts = [matches({"a": condition}, to_json({"a": value})) for value in (matching, other)]
    assert verdicts == [True, False]


def test_a_body_in_extended_json_is_read_like_the_outboxs_own():
    body = json_util.dumps({"at": THREE, "id": ID, "total": Decimal128("150.00")}).encode()
    query = {"at": {"$gt": "2027-01-15"}, "id": {"$oid": str(ID)}, "total": {"$gt": 99}}
    assert [matches(query, body), matches(query | {"total": 1}, body)] == [True, False]


def test_a_stored_filter_that_is_now_refused_still_opens():
    stored = with_filter({"$or": [{"a": {"$eq": {"$date": "x"}}}, {"a": {"$in": []}}, {"b": 1}]})
    assert [passed_over(body, [stored]) for body in (b'{"b": 1}', b'{"a": 1}')] == [[], ["id"]]


def test_a_threshold_routes_published_decimals(outbox, add_endpoint, drain, receiver):
    add_endpoint(filter={"total": {"$gte": 100}, "at": {"$gte": THREE}})
    for total in ("150.00", "99.99"):
        outbox.publish("order.paid", {"total": Decimal(total), "at": THREE})
    drain()
    assert [json.loads(request.body)["total"] for request in receiver.requests] == ["150.00"]
