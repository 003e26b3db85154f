from datetime import UTC, datetime, timedelta

import pytest

from outbox.store.monitoring.series import Point, point_key
from outbox.web.dashboard.charts import charts

START = datetime(2030, 1, 1, tzinfo=UTC)


def series(minutes, **by_minute):
    return [
        Point(START + timedelta(minutes=n), **{k: v[n] for k, v in by_minute.items() if n in v})
        for n in range(minutes)
    ]


def test_a_column_sums_attempts_and_takes_the_highest_backlog():
    points = series(360, succeeded={0: 30, 5: 10, 6: 20}, backlog={0: 7, 5: 3, 12: 0})
    throughput, failures, backlog, age = charts(points)
    assert [column.height for column in throughput.columns[:3]] == [100, 50, 0]
    assert throughput.columns[1].tip == "00:06 UTC: 20"
    assert (throughput.summary, throughput.levels) == ("60 in all", ["40", "20", "0"])
    assert (backlog.summary, backlog.levels) == ("peak 7", ["8", "4", "0"])
    # Where nobody sampled, the line has a gap rather than a zero.
    assert [line for line, _ in backlog.stretches] == [
        "M0,12.5 5,12.5 10,12.5",
        "M20,100 25,100 30,100",
    ]
    assert (failures.empty, age.empty) == (
        "No failures in this period",
        "No samples in this period",
    )


@pytest.mark.parametrize("peak", [1, 2, 3, 9, 10, 11, 99, 1001, 86_401, 123_456_789])
def test_the_scale_holds_the_peak_and_a_small_value_still_shows(peak):
    values = {0: peak, 1: 1}
    for chart in charts(
        series(60, succeeded=values, failed=values, backlog=values, oldest_due_age=values)
    ):
        assert 20 <= chart.columns[0].height <= 100
        assert chart.columns[1].height >= 1


def test_the_overview_shows_the_chosen_tenants_figures(operator, admin, db, receiver, drain):
    acme = admin.for_tenant("acme")
    acme.endpoints.add("billing", receiver.url(), keys="order.*")
    acme.endpoints.pause("billing")
    for key in ("order.paid", "order.paid", "unbound"):
        acme.events.publish(key)
    drain()
    earlier = datetime.now(UTC) - timedelta(hours=2)
    db.outbox_series.insert_many(
        point_key(tenant, earlier) | {"succeeded": succeeded, "failed": 1}
        for tenant, succeeded in (("*", 9999), ("acme", 3))
    )
    page = operator.open("/", tenant="acme")
    assert page.texts(".tile strong") == ["0", "2", "none", "0", "1"]
    assert "No worker is running" in page.texts("[role=alert]")[0]
    page = page.follow("6h")
    assert page.texts(".tile small")[:2] == ["75% of attempts succeeded", "2 held"]
    assert len(page.html.select(".chart rect.column")) == 2
    page = operator.open("/", period="48h")
    assert page.texts(".tile strong")[0] == "9,999"
    assert page.texts(".tile small")[0] == "99.9% of attempts succeeded"


def test_the_overview_names_the_worst_endpoints_among_many(operator, admin, db, receiver):
    admin.endpoints.add("healthy", receiver.url())
    healthy, soon = db.outbox_endpoints.find_one(), datetime.now(UTC) + timedelta(hours=1)
    states = {f"a-{number}": {} for number in range(600)} | {
        "s-rested": {"holdUntil": soon - timedelta(hours=2)},
        "t-paused": {"state": "paused", "probeAt": soon},
        "u-paused": {"state": "paused"},
        "v-failing": {"failures": 2},
        "w-down": {"failures": 20, "probeAt": soon},
        "x-disabled": {"state": "disabled"},
        "y-backing-off": {"holdUntil": soon, "tenant": "acme"},
    }
    db.outbox_endpoints.insert_many(
        healthy | {"_id": f"{number:024}", "name": name} | state
        for number, (name, state) in enumerate(states.items())
    )

    def named(**query):
        return operator.open("/", **query).texts(".list a.strong")

    assert named() == ["w-down", "x-disabled", "y-backing-off", "v-failing"]
    assert named(tenant="default") == ["w-down", "x-disabled", "v-failing", "t-paused"]
    assert named(tenant="acme") == ["y-backing-off"]
