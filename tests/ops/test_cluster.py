"""What status, doctor and the metrics each say of pollers, workers and endpoints in trouble."""

import itertools
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outbox.leader import Election
from outbox.ops.health import HealthChecks
from outbox.ops.metrics import render_metrics

WELL = HealthChecks(mongodb=True, broker=True, beat=True, poll=True)


@pytest.fixture
def look(outbox, store, settings):
    def run():
        findings = outbox.json("doctor", code=None)["findings"]
        families = text_string_to_metric_families(render_metrics(store, settings, WELL).decode())
        return SimpleNamespace(
            status=outbox("status").stdout,
            levels={one["cause"]: one["level"] for one in findings},
            doctor=" ".join(one["message"] for one in findings),
            metrics={
                one.name.removeprefix("outbox_"): one.samples[0].value
                for one in families
                if one.samples
            },
        )

    return run


def both_say(seen, sentence):
    assert sentence in seen.status
    assert sentence in seen.doctor


def test_a_worker_with_a_problem_and_a_silent_one(look, heartbeat):
    heartbeat(name="a:1")
    heartbeat(name="b:1", problem="it lacks the handler ledger")
    heartbeat(name="c:1", age=60)
    seen = look()
    both_say(seen, "b:1 cannot do the whole job, since it lacks the handler ledger.")
    both_say(seen, "The heartbeat of c:1 has stopped")
    assert seen.levels["worker_problem"] == seen.levels["worker_silent"] == "problem"
    assert (seen.metrics["workers_with_problem"], seen.metrics["silent_workers"]) == (1, 1)

    heartbeat(name="b:1")
    heartbeat(name="c:1", age=1200)
    seen = look()
    assert (seen.levels.get("worker_problem"), seen.levels["worker_silent"]) == (None, "warning")


def test_several_pollers_and_a_partition_without_one(look, heartbeat, store, settings):
    heartbeat(name="a:1", pollers=2)
    heartbeat(name="b:1", pollers=2)
    a, b = (
        Election(store.leases, settings.lease_name("poll"), lease_time=120, slots=2, node=node)
        for node in ("a:1", "b:1")
    )
    one, both = a.run_if_leader(lambda: (look(), b.run_if_leader(look)))

    both_say(one, "Nobody polls partition 2 of 2")
    assert one.levels["partition_without_poller"] == "problem"
    assert (one.metrics["partitions"], one.metrics["partitions_without_poller"]) == (2, 1)
    pollers = [line.split() for line in both.status.splitlines() if line.startswith("Poller")]
    assert pollers == [["Poller", "1", "a:1"], ["Poller", "2", "b:1"]]
    assert "problem" not in both.levels.values()
    assert both.metrics["partitions_without_poller"] == 0


def test_workers_that_disagree(look, heartbeat):
    same = {"claim_timeout": 60, "key_ids": frozenset("k"), "pollers": 3}
    heartbeat(name="a:1", **same)
    heartbeat(name="b:1", **same)
    assert look().metrics["worker_disagreements"] == 0
    heartbeat(name="b:1", **same | {"claim_timeout": 90, "key_ids": frozenset("x")})
    heartbeat(name="old:1")
    seen = look()
    both_say(seen, "OUTBOX_POLLERS: 3 on a:1, b:1; 1 on old:1.")
    both_say(seen, "OUTBOX_CLAIM_TIMEOUT: 60s on a:1; 90s on b:1.")
    both_say(seen, "their secret keys: set 1 on a:1; set 2 on b:1.")
    assert (seen.metrics["worker_disagreements"], seen.metrics["partitions"]) == (3, 1)


def test_endpoints_that_workers_cannot_serve(look, heartbeat, seed, admin):
    seed.deliveries(seed.endpoint("fine"), "ready")
    seed.endpoint("queue", "bank", problem="boto3 is not installed")
    heartbeat(name="a:1")
    seen = look()
    both_say(seen, "cannot serve queue (tenant bank), since boto3 is not installed.")
    assert "1 healthy, 1 unsupported" in seen.status
    assert seen.levels["endpoint_unsupported"] == "problem"
    assert seen.metrics["unsupported_endpoints"] == 1
    assert admin.for_tenant("bank").status.overview().endpoints["unsupported"] == 1


def test_the_counts_agree_with_each_endpoints_own_health(look, store, seed, admin):
    hour = timedelta(hours=1)
    ids = [
        seed.endpoint(f"e{number}", **{k: v for part in parts for k, v in part.items()})
        for number, parts in enumerate(
            itertools.product(
                [{}, {"state": "paused"}, {"state": "disabled"}],
                [{}, {"problem": "no library"}],
                [{}, {"failures": 0}, {"failures": 1}, {"failures": 20, "probeAt": seed.now}],
                [{}, {"holdUntil": seed.now - hour}, {"holdUntil": seed.now + hour}],
                [{}, {"refusals": 4}, {"refusals": 5}],
            )
        )
    ]
    expected = Counter(one.health(seed.now) for one in store.endpoints.load(ids).values())
    expected["failing"] += expected.pop("down") + expected.pop("backing_off")
    assert admin.status.overview().endpoints == expected
    assert look().levels["endpoint_refusing"] == "warning"
