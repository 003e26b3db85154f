"""Readers for an event's single fields, shared by `publish` and by raw inserts.

`name` is for the error. In an optional field, null and "" mean absent.
"""

import hashlib
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import UUID

from bson import Binary, DatetimeMS, Decimal128, ObjectId
from bson.binary import OLD_UUID_SUBTYPE

from outbox.errors import InvalidEvent, InvalidInput, TooLarge
from outbox.model.headers import check_characters, check_headers
from outbox.model.names import DEFAULT_TENANT, check_name
from outbox.model.payload import as_utc, as_uuid

MAX_KEY_BYTES = 255

_EXACT_IN_A_DOUBLE = 2**53
_MAX_INT64 = 2**63 - 1
_DECIMAL_DIGITS = 34
# These patterns match exactly what `read_key` writes.
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
_OBJECT_ID = re.compile(r"[0-9a-f]{24}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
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
    if isinstance(value, Binary) and value.subtype == OLD_UUID_SUBTYPE:
        raise InvalidEvent(
            f"{name} is a legacy UUID (binary subtype 3), whose byte order differs between "
            "drivers: set uuidRepresentation=standard in the producer's driver, or give text"
        )
    if (number := _whole_number(value)) is None:
        raise InvalidEvent(
            f"{name} is of type {type(value).__name__} and cannot serve as an identifier: "
            "give text, an exact whole number, an ObjectId or a UUID"
        )
    if abs(number) >= 10**MAX_KEY_BYTES:
        raise TooLarge(f"{name} has more digits than the limit of {MAX_KEY_BYTES}: shorten it")
    return read_text(name, str(number))


def with_prefix(prefix: str, key: str) -> str:
    """Join the two into an identifier. A key that would not fit is replaced by its hash."""
    try:
        return read_text("the id", prefix + key)
    except InvalidEvent:
        return prefix + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def key_spellings(key: str) -> list[object]:
    """List the stored values that `read_key` reads as `key`, for a query's `$in`."""
    spellings: list[object] = [key]
    if _WHOLE_NUMBER.fullmatch(key):
        if abs(number := int(key)) <= _MAX_INT64:
            spellings.append(number)
        elif len(key.strip("-0")) <= _DECIMAL_DIGITS:
            spellings.append(Decimal128(key))
    if _OBJECT_ID.fullmatch(key):
        spellings.append(ObjectId(key))
    elif _UUID.fullmatch(key):
        spellings.append(Binary.from_uuid(UUID(key)))
    return spellings


def read_tenant(value: object, default: str = DEFAULT_TENANT) -> str:
    """A tenant is a name, or any identifier whose text is one."""
    return read_name(
        "tenant", value if isinstance(value, str) else read_key("tenant", value), default
    )


def tenant_spellings(tenant: str) -> list[object]:
    """List the stored values that `read_tenant` reads as `tenant`, for a query's `$in`."""
    return [tenant, None, ""] if tenant == DEFAULT_TENANT else key_spellings(tenant)


def read_name(name: str, value: object, default: str) -> str:
    """Read the name of a tenant or an exchange."""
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
        "or Unix time in seconds, milliseconds, microseconds or nanoseconds"
    )


def _as_datetime(value: object) -> datetime:
    if isinstance(value, datetime):
        return as_utc(value)
    if isinstance(value, str):
        return as_utc(datetime.fromisoformat(value.strip().upper()))
    if isinstance(value, DatetimeMS):
        return datetime.fromtimestamp(int(value) / 1000, UTC)
    match value:
        case int() | float():
            # Each range covers the years 2001 to 5138. A small number is a delay, not a time.
            for per_second in (1, 10**3, 10**6, 10**9):
                if 1e9 <= value / per_second < 1e11:
                    return datetime.fromtimestamp(value / per_second, UTC)
        case [int(ticks), int(offset)] | {"Ticks": int(ticks), "Offset": int(offset)}:
            # This is .NET's DateTimeOffset: local time in units of 100 ns, and minutes from UTC.
            moment = _EARLIEST + timedelta(microseconds=ticks // 10, minutes=-offset)
            if ticks == 0 or moment.year >= 1970:
                return moment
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
