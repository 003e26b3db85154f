"""Shows a stored event, however malformed it is."""

import base64
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from outbox.endpoints.urls import MASK
from outbox.errors import InvalidEvent
from outbox.manage.paging import to_ref
from outbox.manage.views import EventDetail, EventInfo
from outbox.model.event import event_ref, is_pending, ordering_key_of
from outbox.model.fields import read_headers, read_key, read_time
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, Status
from outbox.model.payload import BINARY, BINARY_TYPE, JSON_TYPE, to_body
from outbox.store.collections import Document

T = TypeVar("T")

_LONGEST = 1000
_SEE_DELIVERIES = "it could not be delivered: see its deliveries"
CREDENTIAL_HEADERS = frozenset({"authorization", "cookie", "x-api-key", "x-auth-token"})


def bookkeeping(row: Document) -> Document:
    own = row.get("outbox")
    return own if isinstance(own, dict) and "receivedAt" in own else {}


def summary(row: Document, *, restricted: bool) -> EventInfo:
    own, get = bookkeeping(row), row.get
    error = _text(get("lastError"))
    # Each outcome of a delivery raises the revision, and may quote a handler's error.
    if error and restricted and own.get("revision") != 1:
        error = _SEE_DELIVERIES
    ref = event_ref(row)
    return EventInfo(
        ref=to_ref(row["_id"]),
        event_id=ref[1] if ref else _or_none(read_key, "eventId", get("eventId")),
        tenant=_text(own.get("tenant") or get("tenant")) or DEFAULT_TENANT,
        exchange=_text(get("exchange")) or DEFAULT_EXCHANGE,
        routing_key=_text(get("routingKey")),
        ordering_key=ordering_key_of(row) or _text(get("orderingKey")) or None,
        status=_status(get("status")),
        last_error=error,
        created_at=_time(get("createdAt")),
        received_at=_time(own.get("receivedAt")),
        not_before=_time(get("notBefore")),
        expires_at=_time(get("expiresAt")),
        finished_at=_time(get("finishedAt")),
    )


def detail(row: Document, *, restricted: bool) -> EventDetail:
    payload = row.get("payload")
    try:
        body = to_body(payload, sys.maxsize, stored=True)
    except InvalidEvent:
        body = repr(payload).encode(errors="backslashreplace")
    text = None
    with suppress(UnicodeDecodeError):
        text = None if b"\0" in body else body.decode()
    read = _or_none(read_headers, row.get("headers"), row.get("contentType"))
    headers, content_type = read or ({}, None)
    if read and not content_type:
        content_type = BINARY_TYPE if isinstance(payload, BINARY) else JSON_TYPE
    return EventDetail(
        **vars(summary(row, restricted=restricted)),
        content_type=content_type,
        headers={n: MASK if n.lower() in CREDENTIAL_HEADERS else v for n, v in headers.items()},
        payload=text,
        payload_base64=base64.b64encode(body).decode() if text is None else None,
        size=len(body),
    )


def _status(status: object) -> Status:
    """An unknown status shows as PENDING, since the poller has yet to fail its event."""
    known = not is_pending(status) and status in tuple(Status)
    return Status(str(status)) if known else Status.PENDING


def _text(value: object) -> str | None:
    if value is None:
        return None
    return str(value)[:_LONGEST].encode(errors="backslashreplace").decode()


def _time(value: object) -> datetime | None:
    return _or_none(read_time, "time", value)


def _or_none(read: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return read(*arguments)
    except InvalidEvent:
        return None
