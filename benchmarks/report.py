"""Medians, and ratios against the targets."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from chaos.builds import CHECKOUT

_POLLERS = "30 tenants, 20 ms away, "
# Each row has a title, a figure, the two measurements that it is taken from, and the least ratio.
RATIOS = (
    ("throughput, to the baseline's", "per_second", "10 endpoints", "baseline", 4),
    ("p50 latency, the baseline's to ours", "p50_ms", "baseline latency", "latency", 20),
    ("p99 latency, the baseline's to ours", "p99_ms", "baseline latency", "latency", 8),
    ("slow receivers", "per_second", "100 receivers of 200 ms", "100 instant receivers", 0.7),
    ("batches", "per_second", "batches of 100 in 200 ms", "single requests of 200 ms", 4),
    ("at scale, to the usual size", "per_second", "at scale", "10 endpoints", 0.8),
    ("tasks, to bare Celery's", "jobs_per_second", "no-op tasks", "bare Celery", 0.4),
    ("handlers, to PgQueuer's", "jobs_per_second", "no-op handlers", "PgQueuer", None),
    ("handlers, to Procrastinate's", "jobs_per_second", "no-op handlers", "Procrastinate", None),
    ("three pollers, to one", "per_second", f"{_POLLERS}3 pollers", f"{_POLLERS}1 poller", None),
    ("with a filter, to none", "per_second", "with a filter", "10 endpoints", None),
    ("with a transform, to none", "per_second", "with a transform", "10 endpoints", None),
    ("with retention, to none", "per_second", "with retention running", "10 endpoints", None),
)


class Run(NamedTuple):
    measurement: str
    build: str
    figures: dict


def line(figures):
    return ", ".join(f"{key} {_number(value)}" for key, value in figures.items())


def summary(runs):
    """Return a table of medians for each measurement, and then the ratios between measurements."""
    lines = []
    for measurement, figures in _grouped(runs).items():
        lines.append(measurement)
        for figure, builds in figures.items():
            cells = [f"{build} {_spread(values)}" for build, values in sorted(builds.items())]
            ours = statistics.median(builds.get(CHECKOUT.name, [0]))
            for build, values in builds.items():
                if build != CHECKOUT.name and ours and (theirs := statistics.median(values)):
                    cells.append(f"ours is {ours / theirs:.2f}x")
            lines.append(f"  {figure:26} {'  '.join(f'{cell:36}' for cell in cells).rstrip()}")
    for title, figure, top, bottom, target in RATIOS:
        medians = _our_medians(runs, figure)
        if top in medians and bottom in medians:
            ratio = medians[top] / medians[bottom]
            verdict = target and f" (target {target}x, {'met' if ratio >= target else 'MISSED'})"
            lines.append(f"{title}: {ratio:.2f}x{verdict or ''}")
    return "\n".join(lines)


def _grouped(runs):
    """Return the values by measurement, figure and build."""
    grouped = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for measurement, build, figures in runs:
        for figure, value in figures.items():
            grouped[measurement][figure][build].append(value)
    return grouped


def _our_medians(runs, figure):
    found = {name: figures[figure][CHECKOUT.name] for name, figures in _grouped(runs).items()}
    return {name: statistics.median(values) for name, values in found.items() if values}


def _spread(values):
    extremes = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(statistics.median(values)) + extremes


def _number(value):
    return f"{value:,.{2 if isinstance(value, float) and value < 10 else 0}f}"
