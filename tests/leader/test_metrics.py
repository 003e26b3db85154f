import logging

from prometheus_client import CollectorRegistry

from outbox.leader import (
    Elected,
    Election,
    ElectionEvent,
    MemoryLeases,
    PrometheusCollector,
    Totals,
    election_totals,
    metrics,
)
from tests.leader.faulty import Faulty, down


def test_each_event_is_counted_by_name(clock, name):
    def work():
        clock.now += 95

    backend, seen = Faulty(), []
    election = Election(backend, name, lease_time=100, renew=False, observer=seen.append)
    backend.acquire(name, slots=1, owner="x", node="dead", lease_time=10)
    election.run(work)
    clock.now += 12
    election.run(work)
    election.run(lambda: 1 / 0)
    backend.faults["acquire"] = down
    election.run(work)

    assert seen[:2] == [ElectionEvent(name, "attempt"), ElectionEvent(name, "skipped")]
    assert ElectionEvent(name, "takeover_latency", 12) in seen
    assert election_totals()[name] == Totals(
        attempts=4,
        elected=2,
        skipped=1,
        failed=2,
        lost=1,
        ownership_changes=1,
        bodies=2,
        body_seconds=95,
        takeovers=1,
        takeover_seconds=12,
    )
    registry = CollectorRegistry()
    registry.register(PrometheusCollector())
    for sample, value in [
        ("attempts_total", 4),
        ("body_duration_seconds_sum", 95),
        ("takeover_latency_seconds_count", 1),
    ]:
        assert registry.get_sample_value(f"outbox_leader_{sample}", {"name": name}) == value


def test_a_broken_observer_is_reported_once_and_changes_nothing(caplog):
    election = Election(MemoryLeases(), "job", observer=lambda event: 1 / 0)
    assert [election.run(lambda: 1) for _ in range(2)] == [Elected(1), Elected(1)]
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 1


def test_the_number_of_names_is_limited():
    tally = metrics.Tally()
    for number in range(metrics.MAX_NAMES + 5):
        tally.add(ElectionEvent(str(number), "attempt"))
    assert len(tally.read()) == metrics.MAX_NAMES + 1
    assert tally.read()["(other)"].attempts == 5
