"""Cursors, the checks that all listings share, and walks through a whole listing."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from datetime import datetime
from operator import add
from typing import Any, TypeVar

import bson
from bson import CodecOptions, DatetimeConversion, MaxKey, ObjectId
from bson.errors import BSONError

from outbox.errors import InvalidInput, OutboxError
from outbox.manage.views import Discarded, Page, Replayed
from outbox.model.fields import read_time
from outbox.model.names import Status
from outbox.security import SecretBox
from outbox.store.paging import Position, RowPage, bad_cursor

T = TypeVar("T")
Total = TypeVar("Total", Replayed, Discarded)
Progress = Callable[[T], object] | None

DEFAULT_LIMIT = 50
MAX_LIMIT = 1000
NO_REF = "_"  # It stands for an `_id` with invalid UTF-8, which no query can name.

_CURSOR = "cursor"
_CODEC: CodecOptions[dict[str, Any]] = CodecOptions(
    tz_aware=True, datetime_conversion=DatetimeConversion.DATETIME_AUTO
)
_NO_KEY = (list, bson.Regex, bson.Code, MaxKey)


def to_cursor(position: Position, box: SecretBox) -> str:
    """A cursor is encrypted, since a page may stop at a document that the caller must not see."""
    # Only a malformed event has such a value, and only until the leader has failed it.
    keys = [None if isinstance(key, _NO_KEY) or not _pack(key) else key for key in position]
    return base64.urlsafe_b64encode(box.seal(_CURSOR, {"at": _pack(keys)})).decode().rstrip("=")


def from_cursor(cursor: str, box: SecretBox) -> Position:
    try:
        return list(_unpack(box.open(_CURSOR, base64.urlsafe_b64decode(f"{cursor}=="))["at"]))
    except (OutboxError, ValueError):
        raise bad_cursor() from None


def every_page(listing: Callable[..., Page[T]], **filters: Any) -> Iterator[Page[T]]:
    yield (page := listing(**filters))
    while page.next_cursor:
        yield (page := listing(cursor=page.next_cursor, **filters))


def every_item(listing: Callable[..., Page[T]], **filters: Any) -> Iterator[T]:
    return (item for page in every_page(listing, limit=MAX_LIMIT, **filters) for item in page)


def batches(read: Callable[[Position | None], RowPage[T]]) -> Iterator[list[T]]:
    """Follow a listing of the store to its end."""
    yield (page := read(None)).rows
    while page.next:
        yield (page := read(page.next)).rows


def add_up(total: Total, steps: Iterable[Total], progress: Progress[Total]) -> Total:
    for step in steps:
        total = type(total)(*map(add, astuple(total), astuple(step)))
        if progress:
            progress(total)
    return total


def to_ref(document_id: Any) -> str:
    """Spell an `_id` of any type as text that is safe in a URL."""
    return str(document_id) if isinstance(document_id, ObjectId) else f"_{_pack(document_id)}"


def from_ref(ref: str) -> Any:
    if isinstance(ref, str) and re.fullmatch("[0-9a-f]{24}", ref):
        return ObjectId(ref)
    document_id = _unpack(ref[1:]) if isinstance(ref, str) and ref.startswith("_") else _INVALID
    if document_id is _INVALID or isinstance(document_id, list | bson.Regex):
        raise InvalidInput(f"{ref!r:.100} is not the ref of an event: take it from a listing")
    return document_id


def read_status(status: str | None, allowed: Sequence[Status]) -> Status | None:
    if status is None:
        return None
    if not isinstance(status, str) or status.upper() not in allowed:
        raise InvalidInput(f"status {status!r:.40} is not one of {', '.join(allowed)}")
    return Status(status.upper())


def read_period(since: object, until: object) -> tuple[datetime | None, datetime | None]:
    start, end = read_time("since", since), read_time("until", until)
    if start and end and end < start:
        raise InvalidInput("until is before since, so nothing can match: swap them")
    return _as_stored(start), _as_stored(end)


def _as_stored(time: datetime | None) -> datetime | None:
    return time.replace(microsecond=time.microsecond // 1000 * 1000) if time else None


_INVALID = object()


def _pack(value: object) -> str:
    """The result is empty for invalid UTF-8, which PyMongo can read but not write."""
    try:
        return base64.urlsafe_b64encode(bson.encode({"": value})).decode().rstrip("=")
    except (BSONError, ValueError):
        return ""


def _unpack(text: str) -> Any:
    try:
        value = bson.decode(base64.urlsafe_b64decode(text + "=="), _CODEC)[""]
    except (BSONError, ValueError, KeyError):
        return _INVALID
    return value if _pack(value) == text else _INVALID
