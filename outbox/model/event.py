"""An event, and how to read one from a document that any producer may have written."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from bson import DatetimeMS, Decimal128, Timestamp

from outbox.errors import InvalidEvent
from outbox.model.fields import read_headers, read_key, read_name, read_tenant, read_text, read_time
from outbox.model.names import (
    DEFAULT_EXCHANGE,
    DEFAULT_TENANT,
    EXAMPLE_HEADER,
    SYSTEM_EXCHANGE,
    TEST_KEY_PREFIX,
    Status,
)
from outbox.model.payload import JSON_TYPE, default_content_type, to_body, to_json

# Ignoring a misspelling of one of these would change what is sent, where or when.
_PRODUCERS_FIELDS = (
    *("routingKey", "payload", "eventId", "exchange", "tenant", "contentType", "headers"),
    *("orderingKey", "notBefore", "expiresAt", "seq"),
)
_BY_SPELLING = {name.lower(): name for name in _PRODUCERS_FIELDS}
KNOWN_FIELDS = frozenset(
    (
        *_PRODUCERS_FIELDS,
        *("_id", "status", "createdAt", "outbox", "claimToken"),
        *("claimExpiresAt", "lastError", "finishedAt", "retainFrom"),
        *("byTenant", "filteredBy", "payloadErasedAt"),
    )
)
_SEQ_TYPES = (Timestamp, int, float, Decimal128, datetime, DatetimeMS)
PAYLOAD_ERASED = "its payload was erased, so it cannot be sent"
_SEPARATORS = re.compile(r"[\s_-]")
_TO_ESCAPE = re.compile(r"[^A-Za-z0-9_-]+")


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """What a handler receives. Times are aware and in UTC.

    `by_tenant` is true if the event was published with a tenant's token, and not by your own code.
    `content_type` is empty if the event has no payload and its producer gave no type.
    """

    event_id: str
    routing_key: str
    body: bytes = field(default=b"", repr=False)
    content_type: str = JSON_TYPE
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    tenant: str = DEFAULT_TENANT
    exchange: str = DEFAULT_EXCHANGE
    ordering_key: str | None = None
    created_at: datetime | None = None
    not_before: datetime | None = None
    expires_at: datetime | None = None
    attempt: int = 1
    by_tenant: bool = False

    def json(self) -> Any:
        """The body parsed as JSON, or None if it is empty."""
        return json.loads(self.body) if self.body else None

    @property
    def webhook_id(self) -> str:
        """The same on every attempt, and shared with no other event of any tenant."""
        escaped = _TO_ESCAPE.sub(_percent_encode, self.event_id)
        return escaped if self.tenant == DEFAULT_TENANT else f"{self.tenant}:{escaped}"


def parse_event(doc: Mapping[str, Any], *, max_payload: int, attempt: int = 1) -> Event:
    """Read a stored event, or raise InvalidEvent naming the field."""
    get = doc.get
    if "payloadErasedAt" in doc:
        raise InvalidEvent(PAYLOAD_ERASED)
    if not KNOWN_FIELDS.issuperset(doc):
        _refuse_look_alikes(doc)
    if (routing_key := get("routingKey")) is None:
        raise _no_routing_key(doc)
    seq = get("seq")
    if not _is_absent(seq) and (not isinstance(seq, _SEQ_TYPES) or isinstance(seq, bool)):
        raise InvalidEvent(
            f"seq is of type {type(seq).__name__}: give Timestamp(0, 0), a number or a date"
        )
    payload = get("payload")
    headers, content_type = read_headers(get("headers"), get("contentType"))
    return Event(
        event_id=_event_id(doc),
        routing_key=read_text("routingKey", routing_key),
        body=to_body(payload, max_payload, stored=True),
        content_type=content_type or default_content_type(payload),
        headers=headers,
        tenant=read_tenant(get("tenant")),
        exchange=read_name("exchange", get("exchange"), DEFAULT_EXCHANGE),
        ordering_key=read_key("orderingKey", get("orderingKey")),
        created_at=_created_at(get("createdAt")),
        not_before=read_time("notBefore", get("notBefore")),
        expires_at=read_time("expiresAt", get("expiresAt")),
        attempt=attempt,
        by_tenant=get("byTenant") is True,
    )


def is_test(exchange: object, routing_key: object) -> bool:
    """The routing key of a test names the one endpoint that gets it."""
    return exchange == SYSTEM_EXCHANGE and str(routing_key).startswith(TEST_KEY_PREFIX)


def as_sent(event: Event) -> Event:
    """Once it is routed, a test that carries an example takes the routing key of its type."""
    if is_test(event.exchange, event.routing_key) and EXAMPLE_HEADER in event.headers:
        return replace(event, routing_key=event.headers[EXAMPLE_HEADER])
    return event


def event_ref(doc: Mapping[str, Any]) -> tuple[str, str] | None:
    """The tenant and the eventId with their defaults applied, or None if either is malformed."""
    try:
        return read_tenant(doc.get("tenant")), _event_id(doc)
    except InvalidEvent:
        return None


def ordering_key_of(doc: Mapping[str, Any]) -> str | None:
    """The ordering key as text, or None if it is absent or malformed."""
    try:
        return read_key("orderingKey", doc.get("orderingKey"))
    except InvalidEvent:
        return None


def is_pending(status: object) -> bool:
    return status is None or (
        isinstance(status, str) and status.strip().upper() in ("", Status.PENDING)
    )


def _created_at(value: object) -> datetime | None:
    """The field only informs, so a time that cannot be read must not cost the event."""
    try:
        return read_time("createdAt", value)
    except InvalidEvent:
        return None


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _event_id(doc: Mapping[str, Any]) -> str:
    if event_id := read_key("eventId", doc.get("eventId")):
        return event_id
    name, identity = "_id, which stands in for the missing eventId,", doc.get("_id")
    if _is_absent(identity):
        raise InvalidEvent("eventId is missing and _id is empty: give one of them")
    try:
        return read_key(name, identity) or ""
    except InvalidEvent:
        # MongoDB also allows a document, a date or a fraction here.
        return read_text(name, to_json(identity, "_id").decode().strip('"'))


def _refuse_look_alikes(doc: Mapping[str, Any]) -> None:
    for name in doc:
        meant = (
            None if name in KNOWN_FIELDS else _BY_SPELLING.get(_SEPARATORS.sub("", name).lower())
        )
        if meant and _is_absent(doc.get(meant)) and not _is_absent(doc[name]):
            raise InvalidEvent(f"{meant} is missing, but there is {name!r:.100}: rename that field")


def _no_routing_key(doc: Mapping[str, Any]) -> InvalidEvent:
    others = [name for name in doc if name not in KNOWN_FIELDS]
    if close := difflib.get_close_matches("routingKey", others, 1):
        return InvalidEvent(f"routingKey is missing, but there is {close[0]!r}: rename that field")
    return InvalidEvent('routingKey is missing: add one, such as "order.paid"')


def _percent_encode(match: re.Match[str]) -> str:
    return "%" + match[0].encode().hex("%").upper()
