import json
import re
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from outbox.local.ports import free_port
from outbox.manage import Admin
from outbox.ops.health import check_health
from outbox.store.monitoring.stats import Stats
from tests.web.server import ADMIN_TOKEN, Server

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def serve(settings):
    servers = []

    def start(**changes):
        servers.append(Server(settings.changed(api_token=ADMIN_TOKEN, **changes)))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def scrape(client):
    answer = client.get("/metrics")
    assert answer.status_code == 200
    return [one for family in text_string_to_metric_families(answer.text) for one in family.samples]


def by_name(samples):
    return {" ".join([one.name, *one.labels.values()]): one.value for one in samples}


def test_metrics_hold_the_totals_of_all_processes_and_the_backlog(serve, store, seed):
    series_at_first = by_name(scrape(client := serve().client(ADMIN_TOKEN))).keys()
    for stats in (Stats(store.collections), Stats(store.collections)):
        stats.attempt("shop", "succeeded", 0.1, 2)
        stats.attempt("shop", "failed", 99, None)
        stats.count("recovery", 3, result="reset")
        stats.count("events", outcome="unrouted")
        stats.count("publish_failures")
        stats.flush(seed.now)
    seed.deliveries(seed.endpoint("a"), "ready", 4, age=1000)

    found = by_name(scrape(client))

    expected = {
        "outbox_attempts_total succeeded": 2,
        "outbox_attempts_total failed": 2,
        "outbox_attempts_total gone": 0,
        "outbox_recovery_total reset": 6,
        "outbox_events_total unrouted": 2,
        "outbox_publish_failures_total": 2,
        "outbox_attempt_duration_seconds_bucket 0.025": 0,
        "outbox_attempt_duration_seconds_bucket 0.1": 2,
        "outbox_attempt_duration_seconds_bucket 60.0": 2,
        "outbox_attempt_duration_seconds_count": 4,
        "outbox_delivery_latency_seconds_sum": 4,
        "outbox_deliveries due": 4,
        "outbox_oldest_due_age_seconds": pytest.approx(1000, abs=200),
        "outbox_last_run_age_seconds poll": float("inf"),
        "outbox_leader": 0,
    }
    assert {name: found[name] for name in expected} == expected
    assert found.keys() == series_at_first


def test_metrics_are_for_the_administrator_and_the_probes_for_anyone(serve, settings):
    server = serve()
    with Admin.connect(settings) as admin:
        tenants = admin.tokens.create().token
    for token, status in {None: 401, "wrong": 401, tenants: 403, ADMIN_TOKEN: 200}.items():
        assert server.client(token).get("/metrics").status_code == status
    anyone = server.client(None)
    assert anyone.get("/livez").json() == {"ok": True}
    checks = {"mongodb": True, "broker": True, "beat": False, "poll": False}
    assert anyone.get("/healthz").json() == {"ok": False, "checks": checks}


def test_with_mongodb_away_the_server_lives_and_says_so(serve):
    client = serve(mongo_url=f"mongodb://127.0.0.1:{free_port()}", mongo_timeout=0.2).client(
        ADMIN_TOKEN
    )
    assert client.get("/livez").status_code == 200
    assert client.get("/healthz").status_code == 503
    found = by_name(scrape(client))
    assert (found["outbox_health mongodb"], found["outbox_health broker"]) == (0, 1)


@pytest.mark.parametrize("fault", [None, "tick", "poll", "broker"])
def test_each_fault_alone_makes_it_unhealthy(store, settings, fault):
    changes = {"lease_time": 100}
    if fault == "broker":
        changes["broker_url"] = f"redis://127.0.0.1:{free_port()}"
    for pulse in ("tick", "poll"):
        age = timedelta(seconds=301 if pulse == fault else 200)
        store.workers.note_pulse(pulse, "w", store.clock.now() - age)
    health = check_health(store, settings.changed(**changes))
    assert health.ok is (fault is None)


def test_alerts_dashboard_and_manual_name_only_what_is_exported(serve):
    samples = scrape(serve().client(ADMIN_TOKEN))
    [group] = yaml.safe_load((DOCS / "monitoring/alerts.yml").read_text())["groups"]
    panels = json.loads((DOCS / "monitoring/grafana.json").read_text())["panels"]
    queries = [rule["expr"] for rule in group["rules"]]
    queries += [target["expr"] for panel in panels for target in panel["targets"]]
    selectors = re.findall(r"(outbox_\w+)(\{[^}]*\})?", " ".join(queries))
    assert len(selectors) > 30
    for name, matchers in selectors:
        series = [one.labels for one in samples if one.name == name]
        assert series, name
        for label, values in re.findall(r'(\w+)[=!][=~]?"([^$"]*)"', matchers):
            assert set(values.split("|")) <= {labels.get(label) for labels in series}, name

    manual = (DOCS / "guides/operations.md").read_text()
    exported = {re.sub("(?<=seconds)_(bucket|count|sum)$", "", one.name) for one in samples}
    assert set(re.findall(r"^\| `(outbox_\w+)` \|", manual, re.MULTILINE)) == exported
    for rule in group["rules"]:
        assert f"`{rule['alert']}`" in manual
