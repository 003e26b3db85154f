from datetime import timedelta

import pytest
from bson import ObjectId

from outbox.errors import Forbidden, InvalidInput
from outbox.leader import Election
from outbox.manage import Admin, status
from outbox.store.monitoring import series
from outbox.store.monitoring.backlog import Backlog, Count
from tests.support.waiting import wait_for

PLACES = ("ready", "later", "waiting", "claimed", "failed", "done")
NO_ENDPOINT = dict.fromkeys(
    ("healthy", "failing", "refusing", "unsupported", "paused", "disabled"), 0
)


def overview(store, settings, tenant=None, **options):
    return Admin.from_store(store, settings, tenant=tenant or "*").status.overview(**options)


def figures(backlog):
    names = ("due", "held", "scheduled", "waiting", "in_flight", "failed")
    return [str(getattr(backlog, name)) for name in names]


@pytest.fixture
def low_cap(monkeypatch):
    monkeypatch.setattr(status, "LIVE_CAP", 100)
    monkeypatch.setattr(series, "LIVE_CAP", 100)


@pytest.fixture
def mixed(seed):
    ids = [
        seed.endpoint("a", portal=True),
        seed.endpoint("b", state="paused"),
        seed.endpoint("c", "bank"),
    ]
    for count, place in enumerate(PLACES, 1):
        seed.deliveries(ids[0], place, count, age=-3600 if place == "later" else 1000)
    seed.deliveries(ids[1], "ready", 7, age=9000)
    seed.deliveries(ids[2], "ready", 8, age=2000)
    seed.events(2)
    seed.events(3, status="pending", tenant="bank")
    seed.events(4, status="UNROUTED")
    seed.events(5, status="FAILED", tenant="bank")
    return ids


@pytest.mark.parametrize(
    ("tenant", "deliveries", "age", "events"),
    [
        (None, "9 7 2 3 4 5", 2000, (5, 4, 5)),
        ("default", "1 7 2 3 4 5", 1000, (2, 4, 0)),
        ("bank", "8 0 0 0 0 0", 2000, (3, 0, 5)),
        ("nobody", "0 0 0 0 0 0", None, (0, 0, 0)),
    ],
)
def test_the_backlog_is_split_by_what_it_waits_for(
    store, settings, mixed, tenant, deliveries, age, events
):
    found = overview(store, settings, tenant=tenant)
    assert figures(found.deliveries) == deliveries.split()
    assert found.deliveries.oldest_due_age == pytest.approx(age, abs=200)
    counts = found.events
    assert (counts.pending, counts.unrouted, counts.failed) == tuple(map(Count, events))


def test_each_endpoint_has_its_own_backlog(admin, mixed):
    found = admin.status.backlogs([*mixed, "absent"])
    assert [" ".join(figures(backlog)) for backlog in found.values()] == [
        "1 0 2 3 4 5",
        "0 7 0 0 0 0",
        "8 0 0 0 0 0",
        "0 0 0 0 0 0",
    ]
    assert found[mixed[1]].oldest_due_age is None
    assert admin.status.backlogs([]) == {}


def test_a_tenants_token_sees_neither_hosts_nor_another_tenants_backlog(admin, mixed):
    bank = admin.for_tenant("bank").restricted().status
    assert bank.overview().cluster is None
    assert bank.overview().deliveries.due == bank.backlogs(mixed)[mixed[2]].due == Count(8)
    assert bank.backlogs(mixed)[mixed[0]] == Backlog()
    assert bank.unwell_endpoints(5) == []
    assert admin.status.unwell_endpoints(5) == [("default", "b")]


def test_each_kind_of_token_reads_only_its_share(admin, store, settings, seed, mixed):
    def status_of(token):
        return admin.acting_for(admin.tokens.verify(token.token), "api").status

    handler, shared = seed.endpoint("h", kind="handler"), seed.endpoint("s", "*", state="paused")
    for endpoint in (handler, shared):
        seed.deliveries(endpoint, "ready")
    ids = [mixed[0], mixed[2], handler, shared]
    portal = status_of(admin.tokens.create_portal_link(base_url="http://127.0.0.1"))
    support = status_of(admin.for_tenant("*").tokens.create(scopes=["read"]))
    publisher = status_of(admin.tokens.create(scopes=["publish"]))

    assert [one.due.value for one in portal.backlogs(ids).values()] == [1, 0, 0, 0]
    assert [one.total.value for one in support.backlogs(ids).values()] == [6, 8, 1, 0]
    assert (support.unwell_endpoints(5), support.cluster()) == ([("default", "b")], None)
    for read in (portal.overview, publisher.overview, lambda: publisher.backlogs(ids)):
        with pytest.raises(Forbidden):
            read()


def test_notices_and_filtered_events_do_not_count_as_unrouted(store, settings, seed, db):
    seed.events(2, status="UNROUTED")
    seed.events(1, status="UNROUTED", exchange="orders", tenant="bank")
    seed.events(150, status="UNROUTED", exchange="outbox.system")
    seed.events(150, status="UNROUTED", filteredBy=["an endpoint"])
    db.command("profile", 2)
    counts = [overview(store, settings, tenant).events.unrouted for tenant in (None, "default")]
    db.command("profile", 0)
    assert counts == [Count(3), Count(2)]
    queries = db.system.profile.find({"ns": f"{db.name}.outbox_events"})
    assert max(query["keysExamined"] for query in queries) < 10


def test_whatever_holds_an_endpoint_keeps_it_out_of_the_age(store, settings, seed):
    soon, past = seed.now + timedelta(hours=1), seed.now - timedelta(hours=1)
    holds = [{"state": "disabled"}, {"holdUntil": soon}, {"probeAt": soon, "failures": 20}]
    for number, hold in enumerate(holds):
        seed.deliveries(seed.endpoint(f"e{number}", **hold), "ready", age=9000)
    seed.deliveries(seed.endpoint("free", holdUntil=past), "ready", age=1000)
    found = overview(store, settings)
    assert (found.deliveries.held, found.deliveries.due) == (Count(3), Count(1))
    assert found.deliveries.oldest_due_age < 2000
    assert found.endpoints == NO_ENDPOINT | {"healthy": 1, "failing": 2, "disabled": 1}


def test_work_ages_while_nobody_leads(store, settings, seed):
    seed.deliveries(seed.endpoint("a"), "later", age=1000)
    seed.events(_id=ObjectId.from_datetime(seed.now - timedelta(seconds=3000)))
    found = overview(store, settings)
    assert found.deliveries.due == Count(1)
    assert found.deliveries.oldest_due_age == pytest.approx(1000, abs=200)
    assert found.next_event_age == pytest.approx(3000, abs=200)


def test_a_capped_count_says_so_until_the_leader_has_sampled_it(store, settings, seed, low_cap):
    seed.deliveries(seed.endpoint("a"), "ready", 150)
    seed.events(120)
    assert str(overview(store, settings).deliveries.due) == "100+"
    store.stats.sample(store.clock.now())
    wait_for(lambda: str(overview(store, settings).deliveries.due) == "~150")
    assert str(overview(store, settings).events.pending) == "~120"
    assert store.stats.series.sampled_counts(seed.now + timedelta(days=1)) == {}


def test_samples_make_each_tenants_chart_and_are_throttled(store, seed, mixed):
    store.stats.sample(seed.now)
    seed.deliveries(mixed[0], "ready", 50)
    store.stats.sample(seed.now)
    expected = {None: (25, 2000), "default": (17, 1000), "bank": (8, 2000), "idle": (0, 0)}
    for tenant, (backlog, age) in expected.items():
        unsampled, point = store.stats.series.read(tenant, seed.now, 2)
        assert (point.backlog, point.oldest_due_age) == (backlog, pytest.approx(age, abs=1))
        assert unsampled.backlog is None


def test_it_names_the_leader(store, settings):
    election = Election(store.leases, settings.lease_name("poll"), lease_time=60, node="node-a")
    assert election.run_if_leader(lambda: overview(store, settings).cluster.leader).node == "node-a"
    assert overview(store, settings).cluster.leader is None


def test_the_charts_span_has_a_limit(store, settings):
    with pytest.raises(InvalidInput, match="2,880"):
        overview(store, settings, minutes=3000)


@pytest.mark.parametrize("tenant", [None, "default"])
def test_no_query_reads_more_than_its_cap(admin, store, settings, seed, db, low_cap, tenant):
    ids = [seed.endpoint("a"), seed.endpoint("b", state="paused")]
    for id_ in ids:
        for place in PLACES:
            seed.deliveries(id_, place, 300)
    for state in ("PENDING", "DONE", "FAILED", "UNROUTED"):
        seed.events(300, status=state)

    db.command("profile", 2)
    overview(store, settings, tenant=tenant)
    admin.status.backlogs(ids)
    db.command("profile", 0)

    large = [f"{db.name}.outbox_{name}" for name in ("events", "deliveries")]
    queries = list(db.system.profile.find({"ns": {"$in": large}}))
    assert len(queries) > 20
    for query in queries:
        assert "COLLSCAN" not in query["planSummary"], query["command"]
        assert not query.get("hasSortStage"), query["command"]
        assert query["keysExamined"] <= 115, query["command"]
        assert query["docsExamined"] <= 21, query["command"]


def test_a_tenants_overview_reads_no_key_for_a_quiet_endpoint(store, settings, seed, db):
    quiet = 300
    for number in range(quiet):
        seed.deliveries(seed.endpoint(f"quiet-{number}"), "done", 3)
    busy = seed.endpoint("busy", failures=3)
    for place in PLACES:
        seed.deliveries(busy, place)

    db.command("profile", 2)
    found = overview(store, settings, tenant="default")
    db.command("profile", 0)

    assert found.endpoints == NO_ENDPOINT | {"healthy": quiet, "failing": 1}
    assert found.deliveries.failed == Count(1)

    def examined(what, collection):
        queries = db.system.profile.find({"ns": f"{db.name}.outbox_{collection}"})
        return sum(query[f"{what}Examined"] for query in queries)

    assert 0 < examined("keys", "deliveries") < 30
    assert examined("docs", "endpoints") < 5
