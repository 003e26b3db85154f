"""Turns what the caller gives into documents. Whatever passes here, a worker can read."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from bson import ObjectId, Timestamp

from outbox.errors import InvalidEvent, TooLarge
from outbox.model.fields import read_headers, read_key, read_name, read_tenant, read_text, read_time
from outbox.model.headers import check_headers
from outbox.model.ids import next_id
from outbox.model.names import DEFAULT_EXCHANGE, Status
from outbox.model.payload import BINARY, to_body
from outbox.tracing import has_trace, trace_headers

MAX_BATCH = 1000
# With the largest headers, such a batch still fits one message to MongoDB, of 48 MB.
MAX_BATCH_BYTES = 16 * 1024 * 1024

Key = str | int | ObjectId | UUID
Time = datetime | timedelta

_PENDING = Status.PENDING.value
_FILLED_IN_ON_INSERT = Timestamp(0, 0)


@dataclass(frozen=True, slots=True)
class NewEvent:
    """An event for `publish_many`. The fields are the arguments of `publish`."""

    routing_key: str
    payload: object = field(default=None, repr=False)
    _: KW_ONLY
    event_id: Key | None = None
    ordering_key: Key | None = None
    exchange: str = DEFAULT_EXCHANGE
    tenant: Key | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    content_type: str | None = None
    not_before: Time | None = None
    expires_at: Time | None = None


class Draft(NamedTuple):
    document: dict[str, Any]
    size: int  # The body has this many bytes.
    may_exist: bool  # The caller chose the eventId, so the event may be stored already.


def draft(event: NewEvent, tenant: str, max_payload: int) -> Draft:
    for name in ("event_id", "tenant", "exchange"):
        # An empty variable must not turn dedupe off, or send one tenant's event to another.
        if getattr(event, name) == "":
            raise InvalidEvent(f"{name} is empty: give a value, or leave it out for the default")
    now = datetime.now(UTC)
    identity = next_id()
    event_id = read_key("event_id", event.event_id)
    document: dict[str, Any] = {
        "_id": identity,
        "eventId": event_id or str(identity),
        "tenant": read_tenant(event.tenant, tenant),
        "routingKey": read_text("routing_key", event.routing_key),
        "status": _PENDING,
        "createdAt": now,
        "seq": _FILLED_IN_ON_INSERT,
    }
    body = to_body(event.payload, max_payload)
    if event.payload is not None:
        document["payload"] = body if isinstance(event.payload, BINARY) else body.decode()
    if (exchange := read_name("exchange", event.exchange, DEFAULT_EXCHANGE)) != DEFAULT_EXCHANGE:
        document["exchange"] = exchange
    if ordering_key := read_key("ordering_key", event.ordering_key):
        document["orderingKey"] = ordering_key
    headers, content_type = read_headers(event.headers, event.content_type)
    if content_type:
        document["contentType"] = content_type
    if (trace := trace_headers()) and not has_trace(headers):
        with suppress(InvalidEvent):  # a trace that does not fit must not cost the event
            headers = check_headers(headers | trace)
    if headers:
        document["headers"] = headers
    if event.not_before is not None or event.expires_at is not None:
        document |= _schedule(event, now)
    return Draft(document, len(body), event_id is not None)


def draft_all(events: Iterable[NewEvent], tenant: str, max_payload: int) -> list[Draft]:
    if not isinstance(events, Iterable):
        raise InvalidEvent(f"events is of type {type(events).__name__}: give a list of NewEvent")
    drafts = []
    size = 0
    for index, event in enumerate(events):
        if index == MAX_BATCH:
            raise TooLarge(f"the batch is over the limit of {MAX_BATCH:,} events: split it")
        if not isinstance(event, NewEvent):
            raise InvalidEvent(f"events[{index}] is of type {type(event).__name__}: give NewEvent")
        try:
            drafts.append(draft(event, tenant, max_payload))
        except InvalidEvent as error:
            raise type(error)(f"events[{index}]: {error}") from None
        size += drafts[-1].size
        if size > MAX_BATCH_BYTES:
            raise TooLarge(
                f"the batch's payloads are over the limit of {MAX_BATCH_BYTES:,} bytes: split it"
            )
    return drafts


def _schedule(event: NewEvent, now: datetime) -> dict[str, datetime]:
    start = _moment("not_before", event.not_before, now)
    end = _moment("expires_at", event.expires_at, now)
    if start and end and end <= start:
        raise InvalidEvent("expires_at is not after not_before, so nothing could be sent: move one")
    return {name: time for name, time in (("notBefore", start), ("expiresAt", end)) if time}


def _moment(name: str, value: Time | None, now: datetime) -> datetime | None:
    if isinstance(value, int | float):
        raise InvalidEvent(f"{name} is a bare number: give a datetime, or a timedelta from now")
    if not isinstance(value, timedelta):
        return read_time(name, value)
    try:
        return now + value
    except OverflowError:
        raise InvalidEvent(f"{name} is outside the years 1 to 9999: give a shorter time") from None
