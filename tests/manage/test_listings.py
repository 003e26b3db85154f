from itertools import product

import pytest
from bson import CodecOptions

from outbox import NewEvent
from outbox.store import paging as browse
from outbox.store.deliveries import browse as browse_deliveries
from outbox.store.deliveries import listing_order
from tests.manage.helpers import everything
from tests.manage.history import fill, time_of

PERIODS = ({}, {"since": time_of(100), "until": time_of(300)}, {"since": time_of(200)})


@pytest.fixture
def cramped(admin, db, monkeypatch):
    """A small history with small bounds, so that pages end in every possible way."""
    monkeypatch.setattr(browse, "WINDOWS", (2, 60))
    monkeypatch.setattr(browse_deliveries, "_MERGEABLE", 2)
    fill(admin, db, 400)


def within(time, period):
    if time is None:
        return "until" not in period
    return period.get("since", time) <= time and not period.get("until", time_of(10**6)) <= time


def test_every_mix_of_event_filters_finds_all_that_match_newest_first(admin, db, cramped):
    stored = list(db.outbox_events.with_options(CodecOptions(tz_aware=True)).find())
    stored.sort(key=lambda row: ("outbox" not in row, row["_id"]), reverse=True)
    statuses = (None, "PENDING", "ROUTED", "DONE", "FAILED")
    keys = ((None, None), ("common", None), ("rare", None), ("common", "line"))
    for tenant, status, (routing, ordering), period in product(
        ("*", "default", "tiny"), statuses, keys, PERIODS
    ):
        expected = [
            row["eventId"]
            for row in stored
            if tenant in ("*", row["tenant"])
            and status in (None, row["status"])
            and routing in (None, row["routingKey"])
            and ordering in (None, row.get("orderingKey"))
            and within(row.get("outbox", {}).get("receivedAt"), period)
        ]
        filters = {"status": status, "routing_key": routing, "ordering_key": ordering} | period
        limit = max(2, len(expected) // 3)
        found = everything(admin.for_tenant(tenant).events.list, limit=limit, **filters)
        assert [event.event_id for event in found] == expected, (tenant, filters)


def test_every_mix_of_delivery_filters_finds_all_that_match_newest_first(admin, cramped):
    stored = admin.for_tenant("*").deliveries.list(limit=1000).items
    numbers = [int(one.event_id[1:]) for one in stored]
    assert numbers == sorted(numbers, reverse=True)
    assert len(stored) > 350
    scopes = [("*", None), *product(("default", "tiny"), (None, "main", "rare"))]
    for (tenant, endpoint), status, period in product(
        scopes, (None, "PENDING", "DONE", "FAILED"), PERIODS
    ):
        expected = [
            one
            for one in stored
            if tenant in ("*", one.tenant)
            and status in (None, one.status)
            and endpoint in (None, one.endpoint)
            and within(one.created_at, period)
        ]
        filters = {"status": status, "endpoint": endpoint} | period
        limit = max(2, len(expected) // 3)
        found = everything(admin.for_tenant(tenant).deliveries.list, limit=limit, **filters)
        assert found == expected, (tenant, filters)


def test_no_cursor_tells_of_another_tenants_waiting_events(admin, db, cramped):
    db.outbox_events.update_many({}, {"$set": {"status": "PENDING"}, "$unset": {"outbox": ""}})
    page = admin.for_tenant("nobody").events.list(limit=1)
    assert (page.items, page.next_cursor) == ((), None)


def test_listings_examine_about_a_page_and_never_scan_or_sort(admin, db):
    fill(admin, db, 12_000)
    # It makes two indexes multikey for good, which must not cost them their order.
    own = {"tenant": "x", "receivedAt": time_of(0)}
    db.outbox_events.insert_one(
        {"routingKey": ["a"], "orderingKey": ["a"], "outbox": own, "status": "FAILED"}
    )
    every, default, tiny = map(admin.for_tenant, ("*", "default", "tiny"))
    old = {"since": time_of(1000), "until": time_of(2000)}
    searches = [
        *((one.events, wanted) for one in (every, default, tiny) for wanted in ({}, old)),
        *((every.events, {"status": s}) for s in ("PENDING", "DONE", "FAILED", "UNROUTED")),
        (every.events, {"routing_key": "rare"} | old),
        (every.events, {"ordering_key": "line"} | old),
        (every.events, {"ordering_key": "404"} | old),
        (default.events, {"routing_key": "absent"} | old),
        (default.events, {"event_id": "e5"}),
        (every.events, {"event_id": "404"}),
        *((one.deliveries, wanted) for one in (every, tiny) for wanted in ({}, old)),
        *((every.deliveries, {"status": s}) for s in ("PENDING", "CLAIMED", "DONE", "FAILED")),
        (default.deliveries, {"status": "PENDING"}),
        (default.deliveries, {"endpoint": "rare"}),
        (default.deliveries, {"endpoint": "main", "status": "FAILED"}),
        (every.deliveries, {"event_id": "e5"}),
    ]
    for group, wanted in searches:
        plans = profiled(db, group, wanted)
        assert max(plan["keysExamined"] for plan in plans) < 300, (wanted, plans)
    assert len(profiled(db, every.events, {"status": "ROUTED"})) > 1


def profiled(db, group, wanted):
    """The plans for the first two pages."""
    db.system.profile.drop()
    db.command("profile", 2)
    group.list(limit=20, cursor=group.list(limit=20, **wanted).next_cursor, **wanted)
    db.command("profile", 0)
    big = [f"{db.name}.outbox_{name}" for name in ("events", "deliveries")]
    fields = ["command", "planSummary", "keysExamined", "hasSortStage"]
    plans = list(db.system.profile.find({"ns": {"$in": big}}, fields))
    for plan in plans:
        assert "COLLSCAN" not in plan["planSummary"], plan
        assert not plan.get("hasSortStage"), plan
    return plans


def test_deliveries_of_events_published_together_are_listed_in_order(admin, receiver, drain):
    for name in ("billing", "ledger"):
        admin.endpoints.add(name, receiver.url(), keys="#")
    names = [f"evt_{number}" for number in range(30)]
    for batch in (names[:20], names[20:]):
        admin.events.publish_many(NewEvent("order.paid", event_id=name) for name in batch)
        drain()
    for limit in (1, 7, 50):
        listed = [one.event_id for one in everything(admin.deliveries.list, limit=limit)]
        assert listed == [name for name in reversed(names) for _ in range(2)]


def test_a_millisecond_with_too_many_deliveries_to_sort_loses_none(admin, db, monkeypatch):
    fill(admin, db, 100)
    monkeypatch.setattr(listing_order, "MOST_SORTED", 4)
    listed = [one.id for one in everything(admin.for_tenant("*").deliveries.list, limit=3)]
    assert sorted(listed) == sorted(db.outbox_deliveries.distinct("_id"))
