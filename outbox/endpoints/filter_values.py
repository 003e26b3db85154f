"""What a filter reads into JSON's plain values: decimals and times, which events carry as text.

MongoDB's Extended JSON, such as `{"$date": ...}`, is read too, in a filter and in a body.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

Reader = Callable[[Any], Any]

# A leading zero marks a code, such as the postcode 01234, and not a number.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,200})(\.[0-9]{1,200})?([eE][-+]?[0-9]{1,4})?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ].{2,40})?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NUMBER_TYPES = ("$numberDecimal", "$numberDouble", "$numberInt", "$numberLong")


def as_number(value: Any) -> Decimal | int | None:
    if type(value) is int:
        return value
    if type(value) is float:
        return Decimal(repr(value))
    if type(value) is dict:
        value = _unwrapped(value, *_NUMBER_TYPES)
    if type(value) is str:
        return Decimal(value) if _DECIMAL.fullmatch(value) else None
    return value if type(value) is int else None


def as_time(value: Any) -> datetime | None:
    """A time without a zone is in UTC, and a date is its first moment."""
    try:
        if type(value) is dict:
            value = _unwrapped(value, "$date")
            if (milliseconds := as_number(value)) is not None:
                return _EPOCH + timedelta(milliseconds=float(milliseconds))
        if type(value) is str and _DATE.fullmatch(value):
            moment = datetime.fromisoformat(value.upper())
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    return None


def _as_object_id(value: Any) -> str | None:
    text = _unwrapped(value, "$oid") if type(value) is dict else value
    return text.lower() if type(text) is str and re.fullmatch("[0-9a-fA-F]{24}", text) else None


def _as_uuid(value: Any) -> UUID | None:
    text = _unwrapped(value, "$uuid") if type(value) is dict else value
    try:
        return UUID(text) if type(text) is str and len(text) <= 36 else None
    except ValueError:
        return None


def _unwrapped(value: dict[str, Any], *names: str) -> Any:
    return next(iter(value.values())) if len(value) == 1 and next(iter(value)) in names else None


TYPES: dict[str, Reader] = {"$date": as_time, "$oid": _as_object_id, "$uuid": _as_uuid}
TYPES |= dict.fromkeys(_NUMBER_TYPES, as_number)


def reader_for(operand: Any, *, is_bound: bool = False) -> Reader | None:
    """How to read the values that meet this operand, or None if only MongoDB's rules apply.

    Text that spells a number is one only as a bound: the versions "1.1" and "1.10" stay unequal.
    """
    if type(operand) is dict:
        reader = TYPES.get(next(iter(operand), ""))
    elif type(operand) is str and (not is_bound or as_number(operand) is None):
        reader = as_time
    else:
        reader = as_number
    return reader if reader and reader(operand) is not None else None
