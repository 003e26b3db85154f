"""What a pass reads does not grow with what is stored."""

from functools import partial

import pytest

from outbox import NewEvent
from outbox.dispatch.upkeep import chores_of, remove_finished, sample_backlog
from outbox.store.deliveries.rows import lane_of
from outbox.store.events.candidates import Search, Skip
from outbox.store.shards import EVERYTHING
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import ago

NOW, TOMORROW = ago(0), ago(-86400)


def profile(db, action):
    db.command("profile", 0)
    db.system.profile.drop()
    db.create_collection("system.profile", capped=True, size=50_000_000)
    db.command("profile", 2)
    result = action()
    db.command("profile", 0)
    large = {"$in": [f"{db.name}.outbox_{name}" for name in ("events", "deliveries", "attempts")]}
    operations = list(db.system.profile.find({"ns": large, "planSummary": {"$exists": True}}))
    assert operations
    assert not [op["command"] for op in operations if "COLLSCAN" in op["planSummary"]]
    # Recovery sorts the claims that have expired, and here none has.
    assert not [op["command"] for op in operations if op.get("hasSortStage") and op["nreturned"]]
    return result, sum(op.get("keysExamined", 0) for op in operations)


def whole_round(db, store, settings, leader):
    """Returns the eventIds that a new poller published, and the index keys that all read."""

    def run():
        published = leader.run().published
        for chore in {*chores_of(EVERYTHING), remove_finished} - {sample_backlog}:
            chore(store, settings, store.clock.now())
        result = recover(MongoRecoveryStore(db, settings), leader.publisher, batch_limit=500)
        assert result.error is None
        return published

    return profile(db, run)


def make_deliveries(db, *kinds):
    """Each kind is (how many, their fields). Indexes are built afterwards, which is quicker.

    An id starts with its time, and none of these is old enough for retention to look at it.
    """
    text = {"$toString": {"$add": [{"$multiply": ["$block", 1000]}, "$n", 10**7]}}
    first, *others = (
        [
            {"$documents": [{"block": block} for block in range(number // 1000)]},
            {"$set": {"n": {"$range": [0, 1000]}}},
            {"$unwind": "$n"},
            {"$replaceWith": {"_id": {"$concat": [f"f{kind}", text]}, "eventId": text, **fields}},
        ]
        for kind, (number, fields) in enumerate(kinds)
    )
    db.outbox_deliveries.drop()
    unions = [{"$unionWith": {"pipeline": stages}} for stages in others]
    db.aggregate([*first, *unions, {"$out": "outbox_deliveries"}])


def waiting(endpoint, due):
    fields = {"endpoint": endpoint, "tenant": "default", "status": "PENDING", "size": 1}
    return fields | {"lane": lane_of(endpoint, "default"), "dueAt": due}


@pytest.mark.parametrize("thousands", [2, pytest.param(500, marks=pytest.mark.compat)])
@pytest.mark.timeout(600)
def test_finished_and_future_deliveries_cost_a_poller_nothing(
    db, store, settings, leader, add_endpoint, thousands
):
    endpoint = add_endpoint().id
    make_deliveries(
        db,
        (2000 * thousands, {"endpoint": endpoint, "status": "DONE"}),
        (1000 * thousands, waiting(endpoint, TOMORROW)),
    )
    store.prepare()
    ten = [row["_id"] for row in db.outbox_deliveries.find(sort=[("_id", -1)], limit=10)]
    db.outbox_deliveries.update_many({"_id": {"$in": ten}}, {"$set": {"dueAt": NOW}})

    published, keys = whole_round(db, store, settings, leader)
    assert (len(published), keys <= 100) == (10, True), keys
    published, keys = whole_round(db, store, settings, leader)
    assert (len(published), keys <= 50) == (0, True), keys


def test_backlogs_cost_another_endpoints_claim_nothing(
    db, admin, store, settings, outbox, leader, add_endpoint
):
    ids = [add_endpoint(name, [name]).id for name in ("full", "paused")]
    make_deliveries(db, *((5000, waiting(endpoint, NOW)) for endpoint in ids))
    store.prepare()
    admin.endpoints.pause("paused")
    add_endpoint("other", ["other"])
    published, keys = whole_round(db, store, settings, leader)
    assert (len(published), keys <= settings.batch_size) == (50, True), keys

    outbox.publish("other", event_id="e")
    published, keys = whole_round(db, store, settings, leader)
    assert (published, keys <= 200) == (("e",), True), keys


def test_a_search_steps_over_a_backlog_of_events(db, store):
    busy = [{"tenant": "busy", "routingKey": "a", "status": "PENDING"} for _ in range(2000)]
    db.outbox_events.insert_many(busy)
    db.outbox_events.insert_many([{"tenant": name, "routingKey": "b"} for name in ("busy", "calm")])

    for search, lane in [
        (Search(None, ["busy"], (), 50), ("calm", "b")),
        (Search(None, [], ("busy",), 50), ("calm", "b")),
        (Search("busy", ["a"], (), 50), ("busy", "b")),
        (Search("busy", [], ("a",), 50), ("busy", "b")),
    ]:
        found, keys = profile(db, partial(store.event_queries.pending, search, Skip([], [])))
        assert ([event.lane for event in found.events], keys <= 20) == ([lane], True), keys


def test_a_long_ordering_key_costs_only_its_front(db, store, outbox, leader, add_endpoint):
    add_endpoint()
    outbox.publish_many(NewEvent("a", ordering_key="k") for _ in range(1000))
    front = partial(store.event_queries.unrouted_in_order, [("default", "k")], 10)
    events, keys = profile(db, front)
    assert (len(events), keys <= 20) == (10, True), keys

    leader.run()
    db.outbox_deliveries.update_one({"headOf": {"$exists": True}}, {"$unset": {"headOf": ""}})
    line = db.outbox_deliveries.find_one()["line"]
    promoted, keys = profile(db, lambda: store.delivery_queries.next_heads([line]))
    assert (len(promoted), keys <= 10) == (1, True), keys
