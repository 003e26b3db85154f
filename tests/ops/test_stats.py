from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from pymongo.collection import Collection
from pymongo.errors import AutoReconnect

from outbox.leader import Election
from outbox.store.monitoring.stats import Stats


def test_totals_add_up_across_writers_that_start_together(store):
    now = store.clock.now()

    def work(_):
        stats = Stats(store.collections)
        for _ in range(5):
            stats.count("events", 2, outcome="routed")
            stats.attempt("shop", "succeeded", 0.02, 0.2)
            stats.attempt("bank", "failed", 100, None)
            stats.flush(now)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))

    totals = store.stats.totals()
    assert totals["events"] == {"routed": 60}
    assert totals["attempts"] == {"succeeded": 30, "failed": 30}
    assert totals["duration"] == {"25": 30, "inf": 30, "sum": pytest.approx(3000.6)}
    assert totals["latency"] == {"250": 30, "sum": pytest.approx(6)}
    for tenant, expected in {"shop": (30, 0), "bank": (0, 30), None: (30, 30), "s": (0, 0)}.items():
        [point] = store.stats.series.read(tenant, now, 1)
        assert (point.succeeded, point.failed) == expected


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("failing", ["outbox_counters", "outbox_series"])
def test_a_failed_flush_neither_loses_nor_doubles(store, monkeypatch, failing, applied):
    now, write = store.clock.now(), Collection.bulk_write

    def cut_off(collection, *args, **kwargs):
        if collection.name != failing or applied:
            write(collection, *args, **kwargs)
        if collection.name == failing:
            raise AutoReconnect("cut off")

    store.stats.attempt("shop", "succeeded", 0.1, 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(Collection, "bulk_write", cut_off)
        with pytest.raises(AutoReconnect):
            store.stats.flush(now)
    store.stats.attempt("shop", "succeeded", 0.1, 0.1)
    store.stats.flush(now)

    assert store.stats.totals()["attempts"] == {"succeeded": 2}
    assert store.stats.series.read("shop", now, 1)[0].succeeded == 2


def test_nothing_counted_writes_nothing(store, db):
    store.stats.count("events", 0, outcome="routed")
    store.stats.flush(store.clock.now())
    assert db.outbox_counters.count_documents({}) == db.outbox_series.count_documents({}) == 0


def test_many_tenants_are_spread_over_flushes(store, db):
    now = store.clock.now()
    for number in range(250):
        store.stats.attempt(f"t{number}", "succeeded", 0.1, 0.1)
    store.stats.flush(now)
    assert db.outbox_series.count_documents({}) == 201
    store.stats.flush(now)
    assert db.outbox_series.count_documents({"succeeded": 1}) == 250
    assert store.stats.series.read(None, now, 1)[0].succeeded == 250


def test_elections_are_counted_and_skips_alone_are_flushed_rarely(store, settings):
    now = store.clock.now()
    name, observer = settings.lease_name("poll"), store.stats.observe_election
    first, second = (Election(store.leases, name, lease_time=60, observer=observer) for _ in "12")

    def lead():
        second.run_if_leader(list)
        store.stats.flush(now)
        second.run_if_leader(list)
        store.stats.flush(now + timedelta(seconds=1))

    first.run_if_leader(lead)
    assert store.stats.totals()["elections"] == {"poll": {"elected": 1, "skipped": 1}}
    store.stats.flush(now + timedelta(seconds=20))
    assert store.stats.totals()["elections"]["poll"]["skipped"] == 2
