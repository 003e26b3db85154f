"""Medians, ratios against the targets, and the chart."""

import statistics
from html import escape

# What is compared, with which figure of which two measurements, and the least ratio wanted.
RATIOS = (
    ("throughput, to the baseline's", "per_second", "10 endpoints", "baseline", 4),
    ("p50 latency, the baseline's to ours", "p50_ms", "baseline latency", "latency", 20),
    ("p99 latency, the baseline's to ours", "p99_ms", "baseline latency", "latency", 8),
    (
        "slow to instant receivers",
        "per_second",
        "100 receivers of 200 ms",
        "100 instant receivers",
        0.7,
    ),
    ("at scale, to the usual size", "per_second", "at scale", "10 endpoints", 0.8),
)
_BAR, _ROW, _LABELS = 440, 30, 210


def medians(runs):
    return {
        name: {key: statistics.median(run[key] for run in figures) for key in figures[0]}
        for name, figures in runs.items()
    }


def line(figures):
    return ", ".join(f"{key} {value:,.{2 if value < 10 else 0}f}" for key, value in figures.items())


def summary(results):
    lines = [f"{name}: {line(figures)}" for name, figures in results.items()]
    for title, key, top, bottom, target in RATIOS:
        if top in results and bottom in results:
            ratio = results[top][key] / results[bottom][key]
            verdict = "met" if ratio >= target else "MISSED"
            lines.append(f"{title}: {ratio:.2f}x (target {target}x, {verdict})")
    return "\n".join(lines)


def chart(results):
    """An SVG with a bar for each throughput."""
    rates = {name: row["per_second"] for name, row in results.items() if "per_second" in row}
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
