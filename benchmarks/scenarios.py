"""What is measured. A scenario is a group of measurements, each of which gets an empty site."""

import itertools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks import batches, data, http_publish, measures, neighbours, pages, publish, replay
from benchmarks.history import add_history
from benchmarks.jobs import measure as jobs

_DELAY = 0.02
_TENANTS = 30
_FILTER = {"total": {"$gte": 100}, "data": {"$exists": True}}
_TRANSFORM = '{"amount": {{ payload.total }}, "text": {{ payload.data | json }}}'


def _option(default, help):
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Size:
    """Each field is an option of the command."""

    runs: int = _option(3, "repeats of each measurement; scale and answers are run once")
    events: int = _option(20_000, "events in a backlog; one ordering key gets a tenth of them")
    limit: int = _option(30, "seconds after which a backlog's run is cut")
    seconds: int = _option(20, "length of each measurement that has no backlog")
    backlog: int = _option(200_000, "events in the backlog at scale")
    scale_limit: int = _option(300, "--limit for the baseline, the pollers and the run at scale")
    history: int = _option(1_000_000, "finished events at scale")
    endpoints: int = _option(10_000, "endpoints at scale")
    noise: int = _option(100, "a noisy tenant's size, in percent of the full one")

    def part(self, full_size):
        return max(1, full_size * self.noise // 100)


QUICK = Size(runs=1, events=300, seconds=2, backlog=300, history=2000, endpoints=100, noise=2)


class Measurement(NamedTuple):
    name: str
    run: Callable  # It takes a site and a size, and returns figures by name.
    compared: bool = True  # Another commit is measured too.
    repeated: bool = True
    settings: Mapping = {}


def _start(site, workers=2, *, delay=0, env=()):
    through_a_link = {"mongo_url": site.link(delay)[1]} if delay else {}
    site.start(workers, env=env, **through_a_link)


def _backlog(site, size, endpoints, *, share=1, delay_ms=0, fan_out=False, **deployment):
    data.add_endpoints(site, endpoints, delay_ms=delay_ms, fan_out=fan_out)
    _start(site, **deployment)
    events = data.events(round(size.events * share), endpoints)
    return measures.throughput(site, events, size.limit, copies=endpoints if fan_out else 1)


def _with_storage(site, size):
    figures = _backlog(site, size, 10)
    finished = figures["percent_arrived"] == 100
    return figures | (measures.storage(site, size.events) if finished else {})


def _baseline(site, size):
    """The plain build enqueues everything before it delivers, so a cut run would understate it."""
    site.start_baseline()
    return measures.throughput(site, data.events(size.events, 10), size.scale_limit)


def _one_key(site, size, **deployment):
    data.add_endpoints(site, 1)
    _start(site, **deployment)
    events = list(data.events(size.events // 10, orderingKey="one"))
    figures = measures.throughput(site, events, size.limit)
    arrived = list(site.rig.ask_receiver("arrivals/default"))
    if arrived != [event["eventId"] for event in events[: len(arrived)]]:
        raise RuntimeError("the events of the ordering key arrived out of order")
    return figures


def _routing_alone(site, size):
    """The endpoints are paused, so the poller and MongoDB have the cores to themselves."""
    data.add_endpoints(site, 10)
    for number in range(10):
        site.admin().endpoints.pause(f"endpoint-{number}")
    site.start()
    return measures.routing(site, list(data.events(size.events, 10)))


def _with_options(site, size, **options):
    data.add_endpoints_with(site.admin(), site, 10, **options)
    site.start()
    return measures.throughput(site, data.events(size.events, 10), size.limit)


def _tenants(site, size):
    tenants = [f"tenant-{number}" for number in range(_TENANTS)]
    for tenant in tenants:
        data.add_endpoints(site, 1, tenant=tenant)
    _start(site, 3, delay=_DELAY)
    pairs = zip(data.events(size.events), itertools.cycle(tenants))
    # More pollers route further ahead of delivery, so a cut run would understate them.
    return measures.throughput(site, (e | {"tenant": name} for e, name in pairs), size.scale_limit)


def _latency(site, size, *, rate=50, **deployment):
    data.add_endpoints(site, 10)
    _start(site, **deployment)
    return measures.latency(site, size.seconds, rate)


def _baseline_latency(site, size):
    site.start_baseline()
    return measures.latency(site, size.seconds)


def _steady(site, size):
    data.add_endpoints(site, 10)
    site.start()
    return measures.steady_state(site, 5 * size.seconds)  # A slow growth takes that long to show.


def _idle(site, size):
    data.add_endpoints(site, 10)
    site.start()
    return measures.idle(site, size.seconds)


def _at_scale(site, size):
    add_history(site, size.history, data.add_endpoints(site, size.endpoints))
    site.start()
    return measures.throughput(site, data.events(size.backlog, size.endpoints), size.scale_limit)


def _answers(site, size):
    add_history(site, size.history, data.add_endpoints(site, size.endpoints))
    site.start()
    rounds = list(itertools.islice(pages.answer_times(site), 3))
    return {page: statistics.median(times[page] for times in rounds) for page in rounds[0]}


def _http(site, size):
    return http_publish.measure(site, size.seconds / 2)


def _publishing(site, size):
    measured = publish.measure(site.rig.mongod.url, rounds=size.events // 20)
    return {call: row["ratio"] for call, row in measured.items()}


def _bystander(name, run, **options):
    return Measurement(f"beside {name}", partial(run, **options))


def _own(name, **options):
    run = partial(neighbours.beside_its_own_tenant, **options)
    return Measurement(f"beside its own tenant's {name}", run, compared=False)


_ours = partial(Measurement, compared=False)
_NO_EVENTS = {"CELERY_CONFIG_MODULE": "benchmarks.events_off"}
_held = partial(_bystander, run=neighbours.beside_a_transaction)

SCENARIOS = {
    "throughput": [_ours("baseline", _baseline), Measurement("10 endpoints", _with_storage)],
    "endpoint": [Measurement("1 endpoint", partial(_backlog, endpoints=1))],
    "key": [Measurement("1 ordering key", _one_key)],
    "latency": [_ours("baseline latency", _baseline_latency), Measurement("latency", _latency)],
    "delay": [
        Measurement("10 endpoints, 20 ms away", partial(_backlog, endpoints=10, delay=_DELAY)),
        Measurement("1 ordering key, 20 ms away", partial(_one_key, delay=_DELAY)),
        Measurement("a lone event, 20 ms away", partial(_latency, rate=2, delay=_DELAY)),
    ],
    "pollers": [
        _ours("30 tenants, 20 ms away, 1 poller", _tenants),
        _ours("30 tenants, 20 ms away, 3 pollers", _tenants, settings={"pollers": 3}),
    ],
    "replay": [
        _ours("bare reads and writes", lambda site, size: replay.measure(site, size.events))
    ],
    "routing": [_ours("routing alone", _routing_alone)],
    "options": [
        _ours("with a filter", partial(_with_options, filter=_FILTER)),
        _ours("with a transform", partial(_with_options, transform=_TRANSFORM)),
    ],
    "http": [Measurement("publishing over HTTP", _http)],
    "steady": [Measurement("with retention running", _steady, settings={"retention": 5})],
    "idle": [Measurement("idle", _idle)],
    "variants": [
        Measurement("task events off", partial(_backlog, endpoints=10, env=_NO_EVENTS)),
        Measurement("fan-out to 10", partial(_backlog, endpoints=10, share=0.1, fan_out=True)),
    ],
    "slow": [
        Measurement("100 instant receivers", partial(_backlog, endpoints=100)),
        Measurement("100 receivers of 200 ms", partial(_backlog, endpoints=100, delay_ms=200)),
        Measurement(
            "1 worker, receivers of 2 s",
            partial(_backlog, endpoints=40, share=0.5, delay_ms=2000, workers=1),
        ),
    ],
    "batches": [
        _ours("single requests of 200 ms", partial(batches.to_a_slow_receiver, share=0.15)),
        _ours("batches of 100 in 200 ms", partial(batches.to_a_slow_receiver, batch={"size": 100})),
    ],
    "neighbours": [
        _bystander("nobody", neighbours.beside_nobody),
        _bystander("a burst", neighbours.beside_a_burst),
        _bystander("a fan-out", neighbours.beside_a_fan_out, events=40, endpoints=1000),
        _bystander("a wider fan-out", neighbours.beside_a_fan_out, events=100, endpoints=2000),
        _bystander("events without seq", neighbours.beside_events_without_seq),
        _bystander("hanging endpoints", neighbours.beside_hanging_endpoints),
        _bystander("the highest cap", neighbours.beside_the_highest_cap),
        _held("an open update", delete=False, ordered=False),
        _held("an open delete, with a key", delete=True, ordered=True),
        _bystander("a stuck ordering key", neighbours.beside_a_stuck_key),
        _bystander("a worker without MongoDB", neighbours.beside_a_cut_link, leader=False),
        _bystander("a leader without MongoDB", neighbours.beside_a_cut_link, leader=True),
        _bystander("the wrong key", neighbours.beside_the_wrong_key),
        _bystander("a missing handler", neighbours.beside_a_missing_handler),
    ],
    "inside": [
        _own("burst", noise=neighbours.burst, events=30_000),
        _own("slow filters", noise=neighbours.slow_filters, events=30, copies=10),
        _own("slow template", noise=neighbours.slow_template, events=30),
        _own("large bodies", noise=neighbours.large_events, events=200),
    ],
    "jobs": [
        _ours("bare Celery", partial(jobs.celery_tasks, tracked=False)),
        _ours("no-op tasks", partial(jobs.celery_tasks, tracked=True)),
        _ours("no-op handlers", jobs.handlers),
        _ours("PgQueuer", partial(jobs.on_postgres, name="PgQueuer")),
        _ours("Procrastinate", partial(jobs.on_postgres, name="Procrastinate")),
    ],
    "memory": [Measurement("events of 1 MiB", neighbours.with_large_events)],
    "scale": [Measurement("at scale", _at_scale, repeated=False)],
    "answers": [_ours("answer times in ms", _answers, repeated=False)],
    "publishing": [_ours("publish against insert_one", _publishing)],
}
