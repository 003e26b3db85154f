"""What is measured. A scenario yields (name, figures) once for each run."""

import itertools
from dataclasses import dataclass

from benchmarks import data, measures, pages, publish
from benchmarks.history import add_history


@dataclass(frozen=True)
class Size:
    runs: int = 3
    events: int = 20_000
    seconds: int = 60
    backlog: int = 200_000
    history: int = 1_000_000
    endpoints: int = 10_000


QUICK = Size(runs=1, events=1000, seconds=3, backlog=1000, history=2000, endpoints=100)


def _ours(rig, count, endpoints, *, workers=2, env=(), **options):
    with rig.database() as database:
        data.add_endpoints(database, endpoints, **options)
        with database.outbox(workers, **dict(env)) as processes:
            copies = endpoints if options.get("fan_out") else 1
            return measures.throughput(database, processes, count, endpoints, copies=copies)


def throughput(rig, size):
    for _ in range(size.runs):
        with rig.database() as database, database.baseline() as processes:
            yield "baseline", measures.throughput(database, processes, size.events, 10)
        yield "10 endpoints", _ours(rig, size.events, 10)


def variants(rig, size):
    no_events = {"CELERY_CONFIG_MODULE": "benchmarks.events_off"}
    for _ in range(size.runs):
        yield "1 endpoint", _ours(rig, size.events, 1)
        yield "task events off", _ours(rig, size.events, 10, env=no_events)
        yield "fan-out to 10", _ours(rig, size.events // 10, 10, fan_out=True)


def slow(rig, size):
    for _ in range(size.runs):
        yield "100 instant receivers", _ours(rig, size.events, 100)
        yield "100 receivers of 200 ms", _ours(rig, size.events, 100, delay_ms=200)
        yield (
            "1 worker, receivers of 2 s",
            _ours(rig, size.events // 2, 40, delay_ms=2000, workers=1),
        )


def latency(rig, size):
    for _ in range(size.runs):
        with rig.database() as database, database.baseline():
            yield "baseline latency", measures.latency(database, size.seconds, 10)
        with rig.database() as database:
            data.add_endpoints(database, 10)
            with database.outbox():
                yield "latency", measures.latency(database, size.seconds, 10)


def scale(rig, size):
    with rig.database() as database:
        add_history(database, size.history, data.add_endpoints(database, size.endpoints))
        for _ in range(size.runs):
            with database.outbox() as processes:
                yield (
                    "at scale",
                    measures.throughput(database, processes, size.backlog, size.endpoints),
                )


def answers(rig, size):
    """With as many events as three runs of `scale` end with."""
    with rig.database() as database:
        stored = size.history + 3 * size.backlog
        add_history(database, stored, data.add_endpoints(database, size.endpoints))
        with database.outbox():
            for figures in itertools.islice(pages.answer_times(database), size.runs):
                yield "answer times in ms", figures


def publishing(rig, size):
    for _ in range(size.runs):
        measured = publish.measure(rig.mongod.url, rounds=size.events // 20)
        yield "publish against insert_one", {call: row["ratio"] for call, row in measured.items()}


def idle(rig, size):
    with rig.database() as database:
        data.add_endpoints(database, 10)
        with database.outbox() as processes:
            for _ in range(size.runs):
                yield "idle", measures.idle(processes, size.seconds / 3)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (throughput, variants, slow, latency, scale, answers, publishing, idle)
}
