"""How tenants are divided, on a replica set."""

import pytest
from click.testing import CliRunner

from outbox.cli import cli
from outbox.model.names import bucket_of, partition_of
from outbox.store.shards import Partition

TENANTS = [f"tenant-{n}" for n in range(30)]


def test_the_server_and_the_pollers_agree_on_each_tenants_partition(db, outbox, drain):
    for tenant in TENANTS:
        outbox.publish("k", tenant=tenant)
    drain()
    assert {one["outbox"]["bucket"] for one in db.outbox_events.find()} == {
        *map(bucket_of, TENANTS)
    }
    for slot in range(3):
        own = db.outbox_events.distinct("tenant", Partition(slot, 3).events)
        assert own == sorted(one for one in TENANTS if partition_of(one, 3) == slot) != []


def test_a_poller_is_told_of_its_own_inserts_and_of_those_that_the_server_cannot_place(db, store):
    own = [one for one in TENANTS if partition_of(one, 3) == 1]
    with store.event_queries.watch_inserts(Partition(1, 3)) as stream:
        db.outbox_events.insert_many({"tenant": one} for one in [*TENANTS, "default", 42])
        told = [next(stream)["event"]["tenant"] for _ in range(len(own) + 2)]
    assert sorted(told, key=str) == [42, "default", *sorted(own)]


def test_a_replica_set_cannot_be_sharded(db, outbox_env):
    if db.client.is_mongos:
        pytest.skip("this is a sharded cluster")
    prefix = {"OUTBOX_COLLECTION_PREFIX": "untouched_"}
    result = CliRunner().invoke(cli, "init --shard", env=outbox_env | prefix)
    assert result.exit_code != 0
    assert "give the address of a mongos" in result.output
    assert not [name for name in db.list_collection_names() if name.startswith("untouched_")]
