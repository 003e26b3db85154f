"""Readers for an event's single fields, shared by `publish` and by raw inserts.

`name` is for the error. In an optional field, null and "" mean absent.
"""

from contextlib import suppress
from datetime import UTC, datetime

from bson import DatetimeMS, Decimal128, ObjectId

from outbox.errors import InvalidEvent, InvalidInput, TooLarge
from outbox.model.headers import check_characters, check_headers
from outbox.model.names import check_name
from outbox.model.payload import as_utc, as_uuid

MAX_KEY_BYTES = 255

_EXACT_IN_A_DOUBLE = 2**53
_EARLIEST = datetime.min.replace(tzinfo=UTC)
_LATEST = datetime.max.replace(microsecond=0, tzinfo=UTC)


def read_text(name: str, value: object) -> str:
    """Required text, which may be empty."""
    if not isinstance(value, str):
        raise InvalidEvent(f"{name} is of type {type(value).__name__}: give text")
    size = len(value)
    if not (value.isascii() and value.isprintable()):
        check_characters(name, value)
        size = len(value.encode())
    if size > MAX_KEY_BYTES:
        raise TooLarge(f"{name} has {size:,} bytes, over the limit of {MAX_KEY_BYTES}: shorten it")
    return value if type(value) is str else str.__str__(value)


def read_key(name: str, value: object) -> str | None:
    """An identifier as text: text, a whole number, an ObjectId or a UUID."""
    if value is None:
        return None
    if isinstance(value, str):
        return read_text(name, value) or None
    if isinstance(value, ObjectId):
        return str(value)
    if uuid := as_uuid(value):
        return str(uuid)
    if (number := _whole_number(value)) is None:
        raise InvalidEvent(
            f"{name} is of type {type(value).__name__} and cannot serve as an identifier: "
            "give text, an exact whole number, an ObjectId or a UUID"
        )
    if abs(number) >= 10**MAX_KEY_BYTES:
        raise TooLarge(f"{name} has more digits than the limit of {MAX_KEY_BYTES}: shorten it")
    return read_text(name, str(number))


def read_name(name: str, value: object, default: str) -> str:
    """A tenant or an exchange."""
    if value is None or value in (default, ""):
        return default
    try:
        return str.__str__(check_name(name, value))
    except InvalidInput as error:
        raise InvalidEvent(str(error)) from None


def read_headers(headers: object, content_type: object) -> tuple[dict[str, str], str | None]:
    """The headers without Content-Type, and the content type: its own field, else that header."""
    checked = {} if headers in (None, "", []) else check_headers(headers)
    for name in tuple(checked):
        if name.lower() == "content-type":
            in_header = checked.pop(name)
            content_type = in_header if content_type in (None, "") else content_type
    if content_type is None:
        return checked, None
    return checked, read_text("contentType", content_type) or None


def read_time(name: str, value: object) -> datetime | None:
    if value is None or value == "":
        return None
    if isinstance(value, DatetimeMS) and int(value) > _LATEST.timestamp() * 1000:
        return _LATEST
    with suppress(ValueError, OverflowError):
        moment = _as_datetime(value)
        # Go and .NET store the year 1 for a time that was never set.
        return None if moment == _EARLIEST else moment
    raise InvalidEvent(
        f"{name} is not a time: give a date, ISO 8601 text such as 2030-01-31T12:00:00Z, "
        "or Unix time in seconds or milliseconds"
    )


def _as_datetime(value: object) -> datetime:
    if isinstance(value, datetime):
        return as_utc(value)
    if isinstance(value, str):
        return as_utc(datetime.fromisoformat(value.strip().upper()))
    if isinstance(value, DatetimeMS):
        return datetime.fromtimestamp(int(value) / 1000, UTC)
    if isinstance(value, int | float):
        # The two ranges cover the years 2001 to 5138. A small number is a delay, not a time.
        if 1e9 <= value < 1e11:
            return datetime.fromtimestamp(value, UTC)
        if 1e12 <= value < 1e14:
            return datetime.fromtimestamp(value / 1000, UTC)
    raise ValueError


def _whole_number(value: object) -> int | None:
    if isinstance(value, int):
        return None if isinstance(value, bool) else int(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_IN_A_DOUBLE:
        return int(value)
    if isinstance(value, Decimal128):
        number = value.to_decimal()
        if number.is_finite() and number == number.to_integral_value():
            return int(number)
    return None
