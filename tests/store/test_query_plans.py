"""What a pass reads does not grow with what is stored."""

import pytest

from outbox import NewEvent
from outbox.dispatch.settle import settle
from outbox.dispatch.upkeep import CHORES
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
    assert not [op["command"] for op in operations if op.get("hasSortStage")]
    return result, sum(op.get("keysExamined", 0) for op in operations)


def whole_round(db, store, settings, leader):
    def run():
        result = leader.run()
        settle(store, store.clock.now(), 1000)
        for chore in CHORES:
            chore(store, settings, store.clock.now())
        assert (
            recover(MongoRecoveryStore(db, settings), leader.outlet, batch_limit=500).error is None
        )
        return result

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


@pytest.mark.timeout(600)
@pytest.mark.compat
def test_a_million_finished_and_half_a_million_future_deliveries_cost_a_pass_nothing(
    db, store, settings, leader, add_endpoint
):
    endpoint = add_endpoint().id
    make_deliveries(
        db,
        (1_000_000, {"endpoint": endpoint, "status": "DONE"}),
        (500_000, {"endpoint": endpoint, "status": "PENDING", "wakeAt": TOMORROW}),
    )
    store.prepare()
    ten = [row["_id"] for row in db.outbox_deliveries.find(sort=[("_id", -1)], limit=10)]
    db.outbox_deliveries.update_many({"_id": {"$in": ten}}, {"$set": {"wakeAt": NOW, "dueAt": NOW}})

    result, keys = whole_round(db, store, settings, leader)
    assert result.claimed == 10
    assert keys <= 100
    result, keys = whole_round(db, store, settings, leader)
    assert result.claimed == 0
    assert keys <= 30


def test_backlogs_cost_another_endpoints_claim_nothing(
    db, admin, store, settings, outbox, leader, add_endpoint
):
    def backlog(name):
        endpoint = add_endpoint(name, [name]).id
        return 30_000, {
            "endpoint": endpoint,
            "status": "PENDING",
            "readyFor": endpoint,
            "dueAt": NOW,
        }

    make_deliveries(db, backlog("full"), backlog("paused"))
    store.prepare()
    admin.endpoints.pause("paused")
    add_endpoint("other", ["other"])
    result, keys = whole_round(db, store, settings, leader)
    assert (result.claimed, keys <= settings.batch_size) == (50, True)

    outbox.publish("other", event_id="e")
    result, keys = whole_round(db, store, settings, leader)
    assert result.published == ("e",)
    assert keys <= 200


def test_a_backlog_of_events_and_a_long_line_cost_one_batch(
    db, store, settings, outbox, leader, add_endpoint
):
    add_endpoint()
    for _ in range(5):
        outbox.publish_many(NewEvent("a", ordering_key="k") for _ in range(1000))
    for _ in range(5):
        leader.run()
        settle(store, store.clock.now(), 1000)
    leader.settings = settings.changed(batch_size=10)
    result, keys = whole_round(db, store, settings, leader)
    assert result.events == 10
    assert keys <= 150
    db.outbox_deliveries.update_one({"headOf": {"$exists": True}}, {"$unset": {"headOf": ""}})
    line = db.outbox_deliveries.find_one()["line"]
    promoted, keys = profile(db, lambda: store.delivery_queries.next_heads([line]))
    assert (len(promoted), keys <= 10) == (1, True)
