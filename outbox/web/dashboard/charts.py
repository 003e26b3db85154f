"""The geometry of the overview's charts. The template draws it as SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from outbox.ops.wording import span
from outbox.store.monitoring.series import Point

COLUMNS = 60
STEP = 10  # The width of a column, in a drawing that is 600 by 100.
HEIGHT = 100

_THINNEST = 1.5  # One failure beside a peak of thousands must still show.
_ROUND_AGES = (2, 10, 20, 60, 120, 600, 1200, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True, slots=True)
class Column:
    x: int
    height: float | None  # It is None where nothing was sampled.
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
    succeeded = [sum(point.succeeded for point in group) for group in groups]
    failed = [sum(point.failed for point in group) for group in groups]
    backlog = [_highest(point.backlog for point in group) for group in groups]
    ages = [_highest(point.oldest_due_age for point in group) for group in groups]
    return [
        _bars("Throughput", f"deliveries {each}", "good", succeeded, times, "Nothing delivered"),
        _bars("Failures", f"failed attempts {each}", "bad", failed, times, "No failures"),
        _line("Backlog", "open deliveries", "info", backlog, times, _count, _round_count),
        _line("Oldest due delivery", "time waited", "warn", ages, times, _age, _round_age),
    ]


def _bars(
    title: str, unit: str, tone: str, values: Sequence[int], times: Sequence[str], empty: str
) -> Chart:
    top, total = _round_count(max(values)), sum(values)
    return Chart(
        title,
        unit,
        tone,
        summary=f"{total:,} in all",
        columns=_columns(values, times, top, _count),
        levels=_levels(top, _count),
        times=_axis_times(times),
        is_line=False,
        empty=None if total else f"{empty} in this period",
    )


def _line(
    title: str,
    unit: str,
    tone: str,
    values: Sequence[float | None],
    times: Sequence[str],
    label: Callable[[float], str],
    round_up: Callable[[float], float],
) -> Chart:
    peak = _highest(values)
    top = round_up(peak or 0)
    return Chart(
        title,
        unit,
        tone,
        summary="" if peak is None else f"peak {label(peak)}",
        columns=_columns(values, times, top, label),
        levels=_levels(top, label),
        times=_axis_times(times),
        is_line=True,
        empty="No samples in this period" if peak is None else None,
    )


def _columns(
    values: Sequence[float | None], times: Sequence[str], top: float, label: Callable[[float], str]
) -> list[Column]:
    return [
        Column(
            index * STEP,
            value and round(max(_THINNEST, value / top * HEIGHT), 1),
            f"{time} UTC: {'no sample' if value is None else label(value)}",
        )
        for index, (value, time) in enumerate(zip(values, times, strict=True))
    ]


def _levels(top: float, label: Callable[[float], str]) -> list[str]:
    return [label(top), label(top / 2), "0"]


def _axis_times(times: Sequence[str]) -> list[str]:
    return [times[0], times[COLUMNS // 3], times[2 * COLUMNS // 3], "now"]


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
    return span(seconds).replace(".0s", "s")
