"""Figures and names as people read them, for the commands and the dashboard alike."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from outbox.model.names import DEFAULT_TENANT

if TYPE_CHECKING:
    from outbox.store.monitoring.backlog import Backlog

_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))
_MOST_NAMES = 5


def duration_text(seconds: float) -> str:
    """Write a duration, such as `0.4s`, `42s`, `3m 5s` or `2d 1h`."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    whole = int(seconds)
    for (size, unit), (smaller, small_unit) in pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // smaller
            return f"{whole // size}{unit}" + (f" {rest}{small_unit}" if rest else "")
    return f"{whole}s"


def counted(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def first_few(names: Iterable[str]) -> str:
    """List the first few names in order, and count the rest."""
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMES
    return ", ".join(ordered[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def backlog_parts(backlog: "Backlog") -> str:
    return (
        f"{backlog.due} due, {backlog.held} held, {backlog.scheduled} scheduled, "
        f"{backlog.waiting} waiting in order"
    )


def endpoint_label(tenant: str, name: str) -> str:
    return name if tenant == DEFAULT_TENANT else f"{name} (tenant {tenant})"


def by_reason(named: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Group pairs of a reason and a name, so that each reason is said once."""
    names: dict[str, list[str]] = {}
    for reason, name in named:
        names.setdefault(reason.removesuffix("."), []).append(name)
    return [(reason, first_few(group)) for reason, group in names.items()]
