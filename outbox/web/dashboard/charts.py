"""The geometry of the overview's charts. The template draws it as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from outbox.ops.wording import duration_text
from outbox.store.monitoring.series import Point

COLUMNS = 60
STEP = 10  # The width of a column, in a drawing that is 600 by 100.
HEIGHT = 100

_THINNEST = 1.5  # One failure beside a peak of thousands must still show.
_ROUND_AGES = (2, 10, 20, 60, 120, 600, 1200, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True, slots=True)
class Column:
    x: int
    height: float | None  # A column without a sample has no height.
    tip: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    unit: str
    tone: str
    summary: str
    columns: Sequence[Column]
    levels: Sequence[str]  # The labels of the vertical axis, from the top down.
    times: Sequence[str]
    is_line: bool
    empty: str | None

    @property
    def stretches(self) -> list[tuple[str, str]]:
        """The line and the area below it, for each run of sampled columns."""
        found = []
        for sampled, group in groupby(self.columns, lambda column: column.height is not None):
            if sampled:
                run = [(column.x, round(HEIGHT - (column.height or 0), 1)) for column in group]
                (left, first), (right, last) = run[0], (run[-1][0] + STEP, run[-1][1])
                points = [(left, first), *((x + STEP // 2, y) for x, y in run), (right, last)]
                line = "M" + " ".join(f"{x},{y}" for x, y in points)
                found.append((line, f"{line}V{HEIGHT}H{left}Z"))
        return found


def charts(series: Sequence[Point]) -> list[Chart]:
    """`series` has a point for each minute of a whole number of hours."""
    width = len(series) // COLUMNS
    groups = [series[start : start + width] for start in range(0, len(series), width)]
    style = "%H:%M" if len(series) < 24 * 60 else "%a %H:%M"
    times = [group[0].at.strftime(style) for group in groups]
    each = "a minute" if width == 1 else f"in {width} minutes"

    def chart(title: str, unit: str, tone: str, field: str, no_bars: str | None = None) -> Chart:
        """A count is summed and drawn as bars. A level is drawn as a line of its peaks."""
        combine: Any = sum if no_bars else _highest
        values = [combine(getattr(point, field) for point in group) for group in groups]
        label, round_up = (
            (_age, _round_age) if field == "oldest_due_age" else (_count, _round_count)
        )
        peak = _highest(values)
        top = round_up(peak or 0)
        if no_bars:
            summary, empty = f"{sum(values):,} in all", None if peak else no_bars
        else:
            summary, empty = ("", "No samples") if peak is None else (f"peak {label(peak)}", None)
        columns = [
            Column(
                index * STEP,
                value and round(max(_THINNEST, value / top * HEIGHT), 1),
                f"{time} UTC: {'no sample' if value is None else label(value)}",
            )
            for index, (value, time) in enumerate(zip(values, times, strict=True))
        ]
        levels, axis = [label(top), label(top / 2), "0"], [*times[:: COLUMNS // 3], "now"]
        empty = empty and f"{empty} in this period"
        return Chart(title, unit, tone, summary, columns, levels, axis, not no_bars, empty)

    return [
        chart("Throughput", f"deliveries {each}", "good", "succeeded", "Nothing delivered"),
        chart("Failures", f"failed attempts {each}", "bad", "failed", "No failures"),
        chart("Backlog", "open deliveries", "info", "backlog"),
        chart("Oldest due delivery", "time waited", "warn", "oldest_due_age"),
    ]


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _round_count(peak: float) -> float:
    """The next round number whose half is whole."""
    scale: int = 10 ** math.floor(math.log10(max(peak, 1)))
    tops = (scale * tenths // 10 for tenths in (10, 12, 16, 20, 30, 40, 60, 80, 100))
    return next(top for top in tops if top >= peak and top % 2 == 0)


def _round_age(peak: float) -> float:
    days = _round_count(peak / 86400)
    return next((top for top in _ROUND_AGES if top >= peak), days * 86400)


def _count(value: float) -> str:
    return f"{value:,.0f}"


def _age(seconds: float) -> str:
    return duration_text(seconds).replace(".0s", "s")
