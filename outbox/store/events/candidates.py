"""A pending event as the poller first sees it, and what may keep it out of a batch's write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bson import ObjectId, Timestamp

from outbox.model.delivery import can_address, id_bytes
from outbox.model.event import event_ref, ordering_key_of
from outbox.model.fields import MAX_KEY_BYTES
from outbox.store.collections import Document
from outbox.store.shards import EventRef

_MAX_DOCUMENT = 16 * 1024 * 1024 - 8192
_MAX_ID = 1024


class Candidate(NamedTuple):
    """A malformed tenant or routing key is empty here, and the event fails once it is claimed."""

    document_id: Any
    name: bytes  # This stands for the `_id`, which Python may be unable to hash.
    size: int
    tenant: str
    lane: tuple[str, str]  # These are the tenant and the routing key.
    line: tuple[str, str] | None  # These are the tenant and the ordering key.
    key: tuple[str, str] | None  # The tenant and the eventId, or None if either is malformed.
    turn: tuple[int, int, bytes]  # This is its place in time, as far as Python can tell.

    @classmethod
    def of(cls, row: Document) -> "Candidate":
        key, name = event_ref(row), id_bytes(row["_id"])
        tenant = key[0] if key else tenant_of(row) or ""
        text, seq = row.get("routingKey"), row.get("seq")
        is_key = isinstance(text, str) and len(text) <= MAX_KEY_BYTES
        lane = (tenant, str(text) if is_key and (str(text).isascii() or can_address(text)) else "")
        ordering_key = ordering_key_of(row) if tenant and "orderingKey" in row else None
        line = (tenant, ordering_key) if ordering_key else None
        time = (seq.time, seq.inc) if isinstance(seq, Timestamp) else (0, 0)
        turn = (*time, name if isinstance(row["_id"], ObjectId) else b"")
        return cls(row["_id"], name, row["size"], tenant, lane, line, key, turn)

    @property
    def ref(self) -> EventRef:
        return EventRef(self.document_id, self.tenant, self.key[1] if self.key else "")

    def too_large(self) -> str | None:
        """Say why the event would fail a write that a whole batch shares, if it would."""
        # The claim copies the eventId and the tenant, and malformed ones may have any size.
        if self.size > (_MAX_DOCUMENT if self.key else _MAX_DOCUMENT // 2):
            return (
                f"the document has {self.size:,} bytes, and no room for the outbox's fields: "
                "shrink it"
            )
        if len(self.name) > _MAX_ID:
            return f"_id is over the limit of {_MAX_ID:,} bytes: shorten it"
        return None


class Search(NamedTuple):
    """A search goes over one tenant's routing keys. Without a tenant, it goes over the tenants."""

    tenant: str | None
    skip: Sequence[str]
    after: tuple[Any, ...]  # This is empty, or holds the stored value after which it begins.
    limit: int

    def covers(self, tenant: str) -> bool:
        return tenant not in self.skip if self.tenant is None else tenant == self.tenant


class Skip(NamedTuple):
    """The events that cannot be routed for now."""

    document_ids: list[Any]
    keys: list[tuple[str, str]]  # Each is a tenant and an ordering key.


class Found(NamedTuple):
    events: list[Candidate]
    is_full: bool
    after: tuple[Any, ...]  # The next search goes on from here.
    seconds: float = 0.0  # It took this long, if it had to step over blocked ordering keys.


def tenant_of(row: Document) -> str | None:
    """The tenant as text with its default applied, or None if it is malformed."""
    key = event_ref({"eventId": "any", "tenant": row.get("tenant")})
    return key[0] if key else None
