"""Liquid's `date` filter. Its formats are Ruby's, and a time without a zone is in UTC."""

import re
from datetime import UTC, datetime
from functools import partial
from typing import Any

from dateutil import parser

from outbox.endpoints.transforms.values import DECIMAL, to_text

_DIRECTIVE = re.compile(r"%([-_0^#]*)(\d{0,3})(:{0,2})([A-Za-z%])")
_COMPOUND = {
    "c": "%a %b %e %H:%M:%S %Y",
    "D": "%m/%d/%y",
    "x": "%m/%d/%y",
    "F": "%Y-%m-%d",
    "T": "%H:%M:%S",
    "X": "%H:%M:%S",
    "R": "%H:%M",
    "r": "%I:%M:%S %p",
    "v": "%e-%^b-%Y",
}
_SPACE_PADDED = {"e": "d", "k": "H", "l": "I"}
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5}
_ZONE_HOURS |= {"MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
# JavaScript ends a time with "GMT+0900 (Japan Standard Time)", whose sign dateutil would reverse.
_ZONE_WORDS = re.compile(r"(GMT|UTC)(?=[-+])|\(.*\)$")


def date(value: Any, pattern: Any) -> Any:
    """A value that is not a time passes through unchanged."""
    try:
        moment = _read(value)
    except (ValueError, OverflowError, OSError):
        return value
    if not (pattern := to_text(pattern)):
        return value
    return _write(moment.replace(tzinfo=moment.tzinfo or UTC), pattern)


def _read(value: Any) -> datetime:
    if type(value) is int or (isinstance(value, str) and value.isdigit()):
        return datetime.fromtimestamp(int(value), UTC)
    if not isinstance(value, str) or DECIMAL.fullmatch(value):
        raise ValueError(value)
    if value.lower() in ("now", "today"):
        return datetime.now(UTC)
    moment: datetime = parser.parse(_ZONE_WORDS.sub("", value), tzinfos=_zone)
    moment.utcoffset()  # This raises if the offset is a day or more.
    return moment


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        if name not in _ZONE_HOURS:
            raise ValueError(name)
        return _ZONE_HOURS[name] * 3600
    return offset


def _write(moment: datetime, pattern: str) -> str:
    return _DIRECTIVE.sub(partial(_directive, moment), pattern)


def _directive(moment: datetime, found: re.Match[str]) -> str:
    flags, width, colons, letter = found.groups()
    if letter in "LN":
        digits = int(width or (3 if letter == "L" else 9))
        return f"{moment.microsecond:06}".ljust(digits, "0")[:digits]
    if letter == "z":
        offset = moment.strftime("%z")
        return ":".join([offset[:3], offset[3:5], "00"][: len(colons) + 1]) if colons else offset
    fill = " "
    if letter in _COMPOUND:
        text = _write(moment, _COMPOUND[letter])
    elif letter in "aAbBhpPnt%":
        text = moment.strftime("%p").lower() if letter == "P" else moment.strftime(f"%{letter}")
    elif letter == "Z":
        text = "" if moment.utcoffset() else "UTC"
    elif letter == "s":
        text = str(int(moment.replace(microsecond=0).timestamp()))
    elif letter in "YCymdejHkIlMSuwGgVUW":
        padded = moment.strftime(f"%{_SPACE_PADDED.get(letter, letter)}")
        text, width = str(int(padded)), width or (4 if letter in "YG" else len(padded))
        fill = " " if letter in _SPACE_PADDED else "0"
    else:
        return found[0]
    if "^" in flags or "#" in flags:
        text = text.lower() if "#" in flags and letter in "pZ" else text.upper()
    fill = " " if "_" in flags else "0" if "0" in flags else fill
    return text if "-" in flags else text.rjust(int(width or 0), fill)
