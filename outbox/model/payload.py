"""The one mapping from Python and BSON values to plain JSON.

docs/guides/producers.md has the table.
"""

import base64
import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from bson import Binary, DatetimeMS, DBRef, Decimal128, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.binary import UUID_SUBTYPE
from bson.errors import InvalidBSON

from outbox.errors import InvalidEvent, TooLarge
from outbox.model.orm import from_orm

# This depth is above what MongoDB stores, so every raw document passes.
MAX_DEPTH = 200
JSON_TYPE = "application/json"
BINARY_TYPE = "application/octet-stream"
BINARY = (bytes, bytearray, memoryview)

_AS_TEXT = (ObjectId, UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_REGEX_FLAGS = {"i": re.I, "l": re.L, "m": re.M, "s": re.S, "u": re.U, "x": re.X}
_NOT_FINITE = "is NaN or infinite, which JSON cannot hold: send null or text instead"
_NOT_UNICODE = "is not valid Unicode (a lone surrogate or invalid UTF-8): mend it, or send bytes"
_WRITTEN_IN_FULL_BELOW = 1e21  # From here on JavaScript writes an exponent too.
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class _Unmappable(ValueError):
    """The message continues a sentence that starts with the path of the field."""


def to_json(value: object, name: str = "payload") -> bytes:
    """Return `value` as compact UTF-8 JSON, or raise InvalidEvent with the path of the culprit."""
    try:
        body = _encode(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        _find_culprit(value, name, ())
        raise InvalidEvent(f"{name} cannot be written as JSON: {error}") from error
    if _is_too_deep(body):
        raise _too_deep(name)
    return body


def to_body(payload: object, max_payload: int, *, stored: bool = False) -> bytes:
    """Return the bytes to send. Text that was `stored` goes out as it is, valid UTF-8 or not."""
    if isinstance(payload, str):
        try:
            body = payload.encode("utf-8", "surrogateescape" if stored else "strict")
        except UnicodeEncodeError:
            raise InvalidEvent(f"payload {_NOT_UNICODE}") from None
    elif payload is None:
        return b""
    elif isinstance(payload, BINARY):
        body = bytes(payload)
    else:
        body = to_json(payload)
        if stored and (b".0" in body or b"e+" in body):
            body = to_json(_with_integers(payload))
    if len(body) > max_payload:
        raise TooLarge(
            f"payload has {len(body):,} bytes, over the limit of {max_payload:,}: "
            "send a reference to the data, or raise OUTBOX_MAX_PAYLOAD"
        )
    return body


def default_content_type(payload: object) -> str:
    """An event without a payload has no content type, since zero bytes are not JSON."""
    if isinstance(payload, BINARY):
        return BINARY_TYPE
    return "" if payload is None or payload == "" else JSON_TYPE


def as_utc(moment: datetime) -> datetime:
    """A naive time is UTC, as it is to PyMongo."""
    return moment.replace(tzinfo=UTC) if moment.utcoffset() is None else moment.astimezone(UTC)


def as_uuid(value: object) -> UUID | None:
    if isinstance(value, Binary) and value.subtype == UUID_SUBTYPE and len(value) == 16:
        return UUID(bytes=bytes(value))
    return value if isinstance(value, UUID) else None


def _with_integers(value: object) -> object:
    """Node's driver stores large integers as doubles, and Go refuses `5.0` for an integer."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < _WRITTEN_IN_FULL_BELOW:
        return int(Decimal(repr(value)))
    return value


def _simplify(value: Any) -> object:
    """Take a value that `json` does not know one step towards those that it does."""
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, datetime):
        return _time_text(value)
    if isinstance(value, Decimal | Decimal128):
        number = value if isinstance(value, Decimal) else value.to_decimal()
        if not number.is_finite():
            raise _Unmappable(_NOT_FINITE)
        return str(number)
    if isinstance(value, BINARY):
        return as_uuid(value) or base64.b64encode(bytes(value)).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=_encode)
    return _simplify_rare(value)


def _simplify_rare(value: Any) -> object:
    if (plain := from_orm(value)) is not None:
        return plain
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "model_dump"):
        return value.model_dump()
    if kind.__module__.startswith(("pydantic.", "pydantic_core.")):  # URLs, masked secrets
        return str(value)
    if isinstance(value, DBRef):
        return value.as_doc()
    if isinstance(value, DatetimeMS):
        try:
            return value.as_datetime()
        except (InvalidBSON, OverflowError):
            return int(value)
    if isinstance(value, Timestamp):
        return {"t": value.time, "i": value.inc}
    if isinstance(value, Regex | re.Pattern):
        options = "".join(letter for letter, flag in _REGEX_FLAGS.items() if value.flags & flag)
        return {"pattern": value.pattern, "options": options}
    if isinstance(value, MinKey | MaxKey):
        return {"$minKey" if isinstance(value, MinKey) else "$maxKey": 1}
    raise _Unmappable(
        f"is of type {kind.__name__}, which has no JSON form: "
        "convert it to text, a number, a list or a dict"
    )


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_simplify
).encode


def _time_text(moment: datetime) -> str:
    try:
        moment = as_utc(moment)
    except OverflowError:
        raise _Unmappable("is outside the years 1 to 9999 in UTC: send it as text") from None
    precision = "microseconds" if moment.microsecond % 1000 else "milliseconds"
    return moment.isoformat(timespec=precision).removesuffix("+00:00") + "Z"


def _is_too_deep(body: bytes) -> bool:
    """Measure the depth on the text: walking the value in Python costs more than encoding it."""
    if body.count(b"{") + body.count(b"[") <= MAX_DEPTH:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(_SQUARE, _NOT_STRUCTURE).split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
        if not brackets:
            return False
    return True


def _too_deep(path: str) -> TooLarge:
    return TooLarge(f"{path:.100} is nested deeper than the limit of {MAX_DEPTH}: flatten it")


def _find_culprit(value: object, path: str, parents: tuple[object, ...]) -> None:
    if any(value is parent for parent in parents):
        raise InvalidEvent(f"{path} refers back to a value that holds it: break the cycle")
    if len(parents) > MAX_DEPTH:
        raise _too_deep(path)
    parents = (*parents, value)
    if isinstance(value, dict):
        for key, item in value.items():
            plain = isinstance(key, str) and key.isidentifier()
            inner = f"{path}.{key:.100}" if plain else f"{path}[{key!r:.100}]"
            if not isinstance(key, str | int | float | None):
                raise InvalidEvent(f"{inner} has a key of type {type(key).__name__}: use text")
            _check_scalar(key, f"the key of {inner}")
            _find_culprit(item, inner, parents)
    elif isinstance(value, list | tuple | set | frozenset):
        for index, item in enumerate(value):
            _find_culprit(item, f"{path}[{index}]", parents)
    elif isinstance(value, str | int | float | None):
        _check_scalar(value, path)
    else:
        try:
            simpler = _simplify(value)
        except _Unmappable as error:
            raise InvalidEvent(f"{path} {error}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidEvent(f"{path} cannot be written as JSON: {error}") from error
        _find_culprit(simpler, path, parents)


def _check_scalar(value: str | float | None, path: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidEvent(f"{path} {_NOT_FINITE}") from None
    try:
        _encode(value).encode()
    except UnicodeEncodeError:
        raise InvalidEvent(f"{path} {_NOT_UNICODE}") from None
    except ValueError:
        raise InvalidEvent(f"{path} has too many digits for Python: send it as text") from None
