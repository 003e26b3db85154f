"""A pending event as the poller first sees it, and what may keep it out of a batch's write."""

from typing import Any, NamedTuple

import bson

from outbox.model.delivery import id_bytes
from outbox.model.event import event_ref
from outbox.store.collections import Document

_MAX_DOCUMENT = 16 * 1024 * 1024 - 8192
_MAX_ID = 1024


class Candidate(NamedTuple):
    document_id: Any
    size: int
    stored_tenant: Any
    tenant: str | None  # None if it is malformed.
    key: tuple[str, str] | None  # The tenant and the eventId, or None if either is malformed.

    @classmethod
    def of(cls, row: Document) -> "Candidate":
        key = event_ref(row)
        tenant = key[0] if key else tenant_of(row)
        return cls(row["_id"], row["size"], row.get("tenant"), tenant, key)

    def too_large(self) -> str | None:
        """Say why the event would fail a write that a whole batch shares, if it would."""
        # The claim copies the eventId and the tenant, and malformed ones may have any size.
        if self.size > (_MAX_DOCUMENT if self.key else _MAX_DOCUMENT // 2):
            return (
                f"the document has {self.size:,} bytes, and no room for the outbox's fields: "
                "shrink it"
            )
        if len(id_bytes(self.document_id)) > _MAX_ID:
            return f"_id is over the limit of {_MAX_ID:,} bytes: shorten it"
        return None


def tenant_of(row: Document) -> str | None:
    """The tenant as text with its default applied, or None if it is malformed."""
    key = event_ref({"eventId": "any", "tenant": row.get("tenant")})
    return key[0] if key else None


def can_address(value: Any) -> bool:
    """A value with invalid UTF-8 can be read, but no query can name it."""
    try:
        id_bytes(value)
    except (bson.errors.BSONError, UnicodeError):
        return False
    return True
