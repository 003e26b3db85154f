"""What an event costs on two shards, by the servers' own counters.

Pollers and a worker take turns on the test's clock, so the machine's speed changes no count.
"""

from collections import Counter
from datetime import timedelta

import pytest
from pymongo import MongoClient

from outbox.delivery.recording import report
from outbox.model.hints import Hints
from outbox.model.names import partition_of
from outbox.store.events.queries import EventQueries
from outbox.store.shards import Partition
from tests.invariants.conftest import make_rig  # noqa: F401
from tests.invariants.poller import Poller

pytestmark = pytest.mark.compat

NAMES = [f"shop-{n}" for n in range(99)]
# Four tenants for each of four pollers. The first eight lie on the database's primary shard.
TENANTS = [t for slot in range(4) for t in [n for n in NAMES if partition_of(n, 4) == slot][:4]]
EVENTS = 8000
COMMANDS = ("find", "aggregate", "getMore", "insert", "update", "findAndModify", "delete")


def counters(cluster):
    with MongoClient(cluster.url) as client:
        status = client.admin.command("serverStatus")
    found = Counter(calls=sum(status["metrics"]["commands"][one]["total"] for one in COMMANDS))
    for kind, targets in status["shardingStatistics"]["numHostsTargeted"].items():
        found[f"scattered {kind}"] = targets["manyShards"] + targets["allShards"]
    for shard in cluster.shards.values():
        found["examined"] += shard.command("serverStatus")["metrics"]["queryExecutor"][
            "scannedObjects"
        ]
    return found


@pytest.fixture
def cost_of(cluster, make_rig, command, monkeypatch):  # noqa: F811
    monkeypatch.setattr("outbox.store.events.locks._PATIENCE_SECONDS", 60)
    monkeypatch.setattr("outbox.delivery.health._JUST_READ_SECONDS", 600)

    def deliver(pollers, events, **fields):
        prefix = f"of_{pollers}_"
        assert command("init --shard", OUTBOX_COLLECTION_PREFIX=prefix).exit_code == 0
        rig = make_rig(poll_interval=1, collection_prefix=prefix)
        rig.clock.step = timedelta(microseconds=1)
        for tenant in TENANTS:
            rig.admin.for_tenant(tenant).endpoints.add("hook", "http://127.0.0.1:9/", keys="#")
        new = ({"tenant": TENANTS[n % 16], "routingKey": "k"} | fields for n in range(events))
        rig.events.insert_many(new, ordered=False)
        before = counters(cluster)
        work(rig, [Poller(rig, Partition(slot, pollers)) for slot in range(pollers)], events)
        cost = counters(cluster) - before
        assert rig.deliveries.count_documents({"status": "DONE"}) == events
        return cost

    return deliver


def work(rig, pollers, events):
    """Be a worker that handles a thousand deliveries a second, and works shard by shard."""

    def tell(hints):
        for poller in pollers:
            poller.dispatcher.tell(hints)

    for _ in range(events):
        for poller in pollers:
            poller.work()
        claims = {claim.delivery_id: claim for claim in rig.broker.take()}
        for part in rig.store.shards.delivery_reads("_id", claims):
            jobs = rig.start([claims[id_] for id_ in part["_id"]["$in"]])
            tell(Hints(started=part["_id"]["$in"]))
            while ended := jobs:
                jobs = rig.finish(ended, start_next=True)
                tell(Hints.of(map(report, ended)))
                events -= len(ended)
        if not events:
            return
        rig.advance(max(0.01, len(claims) / 1000))


def test_the_cost_of_an_event_stays_flat_from_one_poller_to_four(cost_of):
    one, four = cost_of(1, EVENTS), cost_of(4, EVENTS)
    print(one, four, sep="\n")
    assert four["calls"] <= 1.25 * one["calls"]
    assert four["examined"] <= 1.25 * one["examined"]


@pytest.mark.parametrize("fields", [{}, {"orderingKey": "k"}], ids=["unordered", "ordered"])
def test_only_the_search_for_new_tenants_goes_to_every_shard(cost_of, fields, monkeypatch):
    searches, pending = [], EventQueries.pending

    def counted(queries, search, skip):
        searches.append(search.tenant)
        return pending(queries, search, skip)

    monkeypatch.setattr(EventQueries, "pending", counted)
    cost = cost_of(2, 800, **fields)
    scattered = {name: count for name, count in cost.items() if name.startswith("scattered")}
    assert scattered == {"scattered find": searches.count(None)}
