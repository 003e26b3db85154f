"""Durations as people write them: 30, 0.5, 500ms, 30s, 5m, 12h, 7d."""

import re
from datetime import timedelta

from outbox.errors import InvalidInput

Duration = float | str | timedelta

MAX_SECONDS = 100 * 365 * 86400

_UNITS = {"ms": 0.001, "": 1.0, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|m|h|d|)", re.ASCII | re.IGNORECASE)


def to_seconds(value: object, argument: str = "") -> float:
    """Read a number of seconds, a `timedelta` or text with a unit. An error names `argument`."""
    seconds = -1.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
        seconds = float(match[1]) * _UNITS[match[2].lower()]
    if not 0 <= seconds <= MAX_SECONDS:
        prefix = f"{argument}: " if argument else ""
        raise InvalidInput(
            f"{prefix}{value!r} is not a duration from 0 to 100 years: "
            "write seconds (30, 0.5) or add a unit (500ms, 30s, 5m, 12h, 7d)"
        )
    return float(seconds)
