"""An event inside a JSON body: in a batch, or in the answer to a pull consumer."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Self

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from outbox.model.event import Event


@dataclass(frozen=True)
class Message:
    """An event. A body that is not UTF-8 text is in `payloadBase64`."""

    __pydantic_config__ = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    event_id: str
    tenant: str
    exchange: str
    routing_key: str
    ordering_key: str | None
    created_at: datetime | None
    not_before: datetime | None
    expires_at: datetime | None
    by_tenant: bool
    attempt: int
    headers: dict[str, str] = field(repr=False)
    content_type: str | None
    payload: str | None = field(repr=False)
    payload_base64: str | None = field(repr=False)
    size: int

    @classmethod
    def of(cls, event: Event, **more: Any) -> Self:
        payload, payload_base64 = text_or_base64(event.body)
        return cls(
            **{name: getattr(event, name) for name in _AS_IN_AN_EVENT},
            headers=dict(event.headers),
            content_type=event.content_type or None,
            payload=payload,
            payload_base64=payload_base64,
            size=len(event.body),
            **more,
        )

    @property
    def event(self) -> Event:
        """The event as a handler gets it, with `body` and `json()`."""
        encoded = self.payload_base64
        return Event(
            **{name: getattr(self, name) for name in _AS_IN_AN_EVENT},
            headers=self.headers,
            content_type=self.content_type or "",
            body=base64.b64decode(encoded) if encoded else (self.payload or "").encode(),
        )


@dataclass(frozen=True)
class ReceivedMessage(Message):
    """An event that a consumer holds until it answers with the `receipt`."""

    receipt: str


_AS_IN_AN_EVENT = {one.name for one in fields(Message)} & {one.name for one in fields(Event)}
_AS_IN_AN_EVENT -= {"headers", "content_type"}


def text_or_base64(body: bytes) -> tuple[str, None] | tuple[None, str]:
    with suppress(UnicodeDecodeError):
        if b"\0" not in body:
            return body.decode(), None
    return None, base64.b64encode(body).decode()
