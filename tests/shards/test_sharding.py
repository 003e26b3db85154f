"""`outbox init --shard`, and the promises that must hold on the shards as on a replica set."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from uuid import uuid4

import pytest
from bson import Binary, Timestamp
from pymongo import MongoClient
from pymongo.errors import DuplicateKeyError

from outbox.model.names import partition_of
from tests.support.waiting import wait_for

# One tenant of each shard, the database's primary first.
TENANTS = [next(t for t in "abcdefgh" if partition_of(t, 2) == slot) for slot in (0, 1)]


def stored_on(server, db, collection):
    with MongoClient(server.url, directConnection=True) as client:
        return list(client[db.name][collection].find())


def subscribe(admin, receiver, tenants):
    for tenant in tenants:
        admin.for_tenant(tenant).endpoints.add("hook", receiver.url(f"/{tenant}"), keys="#")


def bodies(receiver, tenant):
    return [json.loads(one.body) for one in receiver.requests if one.path == f"/{tenant}"]


def causes(command, **env):
    findings = json.loads(command("doctor --json", **env).stdout)["findings"]
    return [
        one["cause"] for one in findings if one["check"] in ("shards", "schema") and one["cause"]
    ]


def test_each_tenant_lies_on_one_shard_and_keeps_its_order_and_its_dedupe(
    cluster, db, shards, admin, outbox, receiver, drain, command
):
    subscribe(admin, receiver, [*TENANTS, "default", "42"])
    for n in (0, 1, 1, 2):
        with db.client.start_session() as session, session.start_transaction():
            for tenant in TENANTS:
                key = {"event_id": n, "ordering_key": "k", "tenant": tenant}
                outbox.publish("k", [n], session=session, **key)
    with pytest.raises(DuplicateKeyError):
        db.outbox_events.insert_one({"tenant": TENANTS[1], "eventId": "1", "routingKey": "k"})
    drain()

    for tenant, shard in zip(TENANTS, shards, strict=True):
        assert bodies(receiver, tenant) == [[0], [1], [2]]
        events, deliveries, attempts = (
            stored_on(cluster.shards[shard], db, f"outbox_{name}")
            for name in ("events", "deliveries", "attempts")
        )
        assert [one["tenant"] for one in events + deliveries] == [tenant] * 6
        assert len(attempts) == 3

    spellings = [{}, {"tenant": ""}, {"tenant": "default"}, {"tenant": 42}, {"tenant": "42"}]
    for spelling in spellings:
        db.outbox_events.insert_one({"eventId": 7, "routingKey": "k", "payload": [7]} | spelling)
    drain()
    assert bodies(receiver, "default") == bodies(receiver, "42") == [[7]]
    statuses = Counter(one["status"] for one in db.outbox_events.find({"eventId": 7}))
    assert statuses == {"DONE": 2, "FAILED": 3}
    assert causes(command, OUTBOX_POLLERS="2") == []
    assert causes(command, OUTBOX_POLLERS="3") == ["pollers_span_shards"]


@pytest.mark.compat
def test_a_database_in_use_is_sharded_beside_its_workers(
    cluster, db, admin, outbox, receiver, start, command
):
    subscribe(admin, receiver, TENANTS)
    start(OUTBOX_POLLERS=2)
    published = []

    def publish():
        for tenant in TENANTS:
            outbox.publish("k", [len(published)], ordering_key="k", tenant=tenant)
        published.append([len(published)])

    def is_balanced():
        publish()
        names = [f"{db.name}.outbox_{name}" for name in ("events", "deliveries", "attempts")]
        status = (db.client.admin.command("balancerCollectionStatus", name) for name in names)
        return all(one["balancerCompliant"] for one in status)

    publish()
    receiver.wait_for(2)
    for _ in range(2):
        shards = json.loads(command("init --shard --json").stdout)["shards"]
        wait_for(is_balanced, timeout=120)
    wait_for(lambda: not db.outbox_events.find_one({"status": {"$ne": "DONE"}}))

    assert [bodies(receiver, tenant) for tenant in TENANTS] == [published] * 2
    moved = stored_on(cluster.shards[shards[1]], db, "outbox_deliveries")
    assert [one["tenant"] for one in moved] == [TENANTS[1]] * len(published)


@pytest.mark.compat
def test_odd_tenants_and_an_id_that_two_shards_hold(db, shards, admin, receiver, drain):
    tenant = uuid4()
    subscribe(admin, receiver, [*TENANTS, str(tenant)])
    raw = {"routingKey": "k", "seq": Timestamp(0, 0)}
    db.outbox_events.insert_many(raw | {"_id": 1, "tenant": t, "payload": [t]} for t in TENANTS)
    db.outbox_events.insert_one(raw | {"tenant": {"not": "a name"}})
    for spelling in (Binary.from_uuid(tenant), str(tenant)):
        db.outbox_events.insert_one(raw | {"tenant": spelling, "eventId": "e", "payload": [1]})
    drain(finish=True)

    assert [bodies(receiver, one) for one in TENANTS] == [[[one]] for one in TENANTS]
    assert bodies(receiver, tenant) == [[1]]
    assert db.outbox_events.count_documents({"status": "FAILED"}) == 2


@pytest.mark.compat
@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (lambda db: db.outbox_events.insert_one({"tenant": ["a"]}), "an array as its tenant"),
        (lambda db: db.outbox_attempts.create_index("mine", unique=True), "the index mine_1"),
        (
            lambda db: db.client.admin.command(
                "shardCollection", db.outbox_attempts.full_name, key={"_id": 1}
            ),
            "unshardCollection",
        ),
    ],
)
def test_what_cannot_be_sharded_is_named_before_any_change(db, command, spoil, advice):
    spoil(db)
    before = db.list_collection_names()
    result = command("init --shard")
    assert result.exit_code != 0
    assert advice in result.output
    assert db.list_collection_names() == before


@pytest.mark.compat
def test_a_shard_that_is_down_stalls_only_its_own_tenants(
    cluster, db, shards, admin, outbox, receiver, start, command
):
    healthy, stalled = TENANTS
    newcomer = next(t for t in "zyxwvuts" if partition_of(t, 2) == 0)
    subscribe(admin, receiver, [*TENANTS, newcomer])
    is_down = threading.Event()
    receiver.respond = lambda request: 200 if is_down.wait(60) else 500
    start(OUTBOX_POLLERS=2, OUTBOX_MONGO_TIMEOUT=5)
    for n in range(2):
        for tenant in TENANTS:
            outbox.publish("k", [n], ordering_key="k", tenant=tenant)
    receiver.wait_for(2)

    with down(cluster.shards[shards[1]]):
        is_down.set()  # The worker now has an outcome for each shard.
        outbox.publish("k", [0], tenant=newcomer)
        finished = {"tenant": {"$in": [healthy, newcomer]}, "status": "DONE"}
        wait_for(lambda: db.outbox_events.count_documents(finished) == 3)
        assert bodies(receiver, stalled) == [[0]]
        assert "shard_unreachable" in causes(command, OUTBOX_MONGO_TIMEOUT="1", OUTBOX_POLLERS="2")

    wait_for(lambda: db.outbox_events.count_documents({"status": "DONE"}) == 5)
    assert bodies(receiver, healthy) == [[0], [1]]
    assert bodies(receiver, stalled) in ([[0], [1]], [[0], [0], [1]])


@contextmanager
def down(server):
    server.kill()
    try:
        yield
    finally:
        server.start()
