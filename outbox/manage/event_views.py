"""Shows a stored event as one caller may see it, however malformed it is."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from outbox.endpoints.headers import WEBHOOQ_KEY_HEADERS, is_credential
from outbox.endpoints.urls import MASK
from outbox.errors import InvalidEvent
from outbox.manage.paging import to_ref
from outbox.manage.scope import Scope
from outbox.manage.views import EventDetail, EventInfo
from outbox.model.event import event_ref, is_pending, ordering_key_of
from outbox.model.fields import read_headers, read_key, read_time
from outbox.model.message import text_or_base64
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, Status
from outbox.model.payload import default_content_type, to_body
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.store.collections import Document
from outbox.store.events.browse import ERASED_AT

T = TypeVar("T")

# `as_seen` adds this field if a portal's event waits for its `notBefore`.
NOT_DUE = "outbox.notDue"

_LONGEST = 1000
SEE_DELIVERIES = "it could not be delivered: see its deliveries"


def bookkeeping(row: Document) -> Document:
    own = row.get("outbox")
    return own if isinstance(own, dict) and "receivedAt" in own else {}


def summaries_of(scope: Scope, rows: Sequence[Document]) -> list[EventInfo]:
    ids = {endpoint_id for row in rows for endpoint_id in _filtered_by(row)}
    endpoints = scope.store.endpoints.load(ids, with_target=False).values()
    names = {one.id: scope.name_of(one) for one in endpoints if scope.sees(one)}
    return [_summary(scope, row, names) for row in rows]


def detail_of(scope: Scope, row: Document) -> EventDetail:
    summary = summaries_of(scope, [row])[0]
    content = {} if summary.erased_at or is_withheld(scope, row) else row
    payload = content.get("payload")
    try:
        body = to_body(payload, sys.maxsize, stored=True)
    except InvalidEvent:
        body = repr(payload).encode(errors="backslashreplace")
    text, encoded = text_or_base64(body)
    read = _or_none(read_headers, content.get("headers"), content.get("contentType"))
    headers, content_type = read or ({}, None)
    if read and not content_type:
        content_type = default_content_type(payload) or None
    return EventDetail(
        **vars(summary),
        content_type=content_type,
        headers={name: MASK if _is_secret(name) else value for name, value in headers.items()},
        payload=text if content else None,
        payload_base64=encoded,
        size=len(body),
    )


def _summary(scope: Scope, row: Document, names: Mapping[str, str]) -> EventInfo:
    own, get = bookkeeping(row), row.get
    error = _text(get("lastError"))
    # Each outcome of a delivery raises the revision, and may quote a handler's error.
    if error and scope.restricted and own.get("revision") != 1:
        error = SEE_DELIVERIES
    return EventInfo(
        ref=to_ref(row["_id"]),
        event_id=_event_id(row),
        tenant=tenant_of(row),
        exchange=exchange_of(row),
        routing_key=_text(get("routingKey")),
        ordering_key=ordering_key_of(row) or _text(get("orderingKey")) or None,
        status=status_of(row),
        last_error=error,
        created_at=time_in(row, "createdAt"),
        received_at=time_in(own, "receivedAt"),
        not_before=time_in(row, "notBefore"),
        expires_at=time_in(row, "expiresAt"),
        finished_at=time_in(row, "finishedAt"),
        by_tenant=get("byTenant") is True,
        filtered_by=tuple(sorted(names[id_] for id_ in _filtered_by(row) if id_ in names)),
        erased_at=time_in(row, ERASED_AT),
    )


def audit_subject(scope: Scope, row: Document) -> tuple[Scope, str]:
    """Return the scope of the event's own tenant, and the event's name in its audit log."""
    return replace(scope, tenant=tenant_of(row)), _event_id(row) or to_ref(row["_id"])


def audited(scope: Scope, action: str, row: Document) -> AbstractContextManager[object]:
    owner, subject = audit_subject(scope, row)
    return owner.audited(action, subject)


def is_withheld(scope: Scope, row: Document) -> bool:
    """An enqueued task's arguments are the application's own, and are not shown over HTTP."""
    if exchange_of(row) == TASKS_EXCHANGE:
        return scope.rights.over_http or scope.restricted
    return scope.rights.portal and NOT_DUE in row


def tenant_of(row: Document) -> str:
    given = bookkeeping(row).get("tenant") or row.get("tenant")
    return _or_none(read_key, "tenant", given) or _text(given) or DEFAULT_TENANT


def exchange_of(row: Document) -> str:
    return _text(row.get("exchange")) or DEFAULT_EXCHANGE


def _event_id(row: Document) -> str | None:
    ref = event_ref(row)
    return ref[1] if ref else _or_none(read_key, "eventId", row.get("eventId"))


def _filtered_by(row: Document) -> list[str]:
    ids = row.get("filteredBy")
    return [one for one in ids if isinstance(one, str)] if isinstance(ids, list) else []


def _is_secret(header: str) -> bool:
    return is_credential(header) and header.lower() not in WEBHOOQ_KEY_HEADERS


def status_of(row: Document) -> Status:
    """An unknown status shows as PENDING, since the poller has yet to fail its event."""
    status = row.get("status")
    known = not is_pending(status) and status in tuple(Status)
    return Status(str(status)) if known else Status.PENDING


def _text(value: object) -> str | None:
    if value is None:
        return None
    return str(value)[:_LONGEST].encode(errors="backslashreplace").decode()


def time_in(row: Document, field: str) -> datetime | None:
    return _or_none(read_time, field, row.get(field))


def _or_none(read: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return read(*arguments)
    except InvalidEvent:
        return None
