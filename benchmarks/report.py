"""Medians, ratios against the targets, and the chart."""

import statistics
from collections import defaultdict
from html import escape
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
_BAR, _ROW, _LABELS = 440, 30, 240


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


def chart(runs):
    """Return an SVG with a bar for each of the checkout's throughputs."""
    rates = _our_medians(runs, "per_second")
    width, height = _LABELS + _BAR + 70, _ROW * len(rates) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2933">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="{_LABELS}" y="22" font-weight="bold">Deliveries a second</text>',
    ]
    for row, (name, rate) in enumerate(rates.items()):
        top, length = 38 + row * _ROW, _BAR * rate / max(rates.values())
        colour = "#9aa5b1" if name == "baseline" else "#2563eb"
        parts += [
            f'<text x="{_LABELS - 10}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6:.0f}" y="{top + 15}">{rate:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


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
