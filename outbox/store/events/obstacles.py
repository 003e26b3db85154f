"""Events that a batch's write cannot take: huge, locked or impossible to address."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import bson
import pymongo
from pymongo.errors import ExecutionTimeout, NetworkTimeout, WriteError

from outbox.logs import describe
from outbox.model.delivery import id_bytes
from outbox.store.collections import Document
from outbox.store.events.queries import EventQueries

log = logging.getLogger(__name__)

# When a write waits for a transaction, either side may be the first to give up.
STOPPED = (WriteError, ExecutionTimeout, NetworkTimeout)

_ONE_CLAIM_TIMEOUT = 0.5
_SET_ASIDE_FOR = 10.0
# For this long afterwards the event is claimed alone, so that it cannot stop a batch again.
_SUSPECT_FOR = 120.0
_MAX_DOCUMENT = 16 * 1024 * 1024 - 8192
_MAX_ID = 1024


class SetAside:
    """Remembers the events that could not be written, so that the others go on without them."""

    def __init__(self, queries: EventQueries) -> None:
        self._queries = queries
        self._entries: list[tuple[float, Any]] = []

    def current(self) -> list[Any]:
        return [id_ for until, id_ in self._entries if until > time.monotonic()]

    def suspects(self) -> list[Any]:
        oldest = time.monotonic() - _SUSPECT_FOR
        self._entries = [entry for entry in self._entries if entry[0] > oldest]
        return [id_ for _, id_ in self._entries]

    @contextmanager
    def if_stopped(self, document_id: Any) -> Iterator[None]:
        try:
            with pymongo.timeout(_ONE_CLAIM_TIMEOUT):
                yield
        except STOPPED as error:
            self._queries.exists(document_id)  # This raises if the server is at fault.
            self._entries.append((time.monotonic() + _SET_ASIDE_FOR, document_id))
            log.warning(
                "the event with _id %.100r is held by an open transaction or cannot be written, "
                "and waits while the others go on: %s",
                document_id,
                describe(error),
            )


def too_large(candidate: Document, *, has_key: bool) -> str | None:
    """Such an event would fail a write that a whole batch shares."""
    # The claim copies the eventId and the tenant, and malformed ones may have any size.
    if (size := candidate["size"]) > (_MAX_DOCUMENT if has_key else _MAX_DOCUMENT // 2):
        return f"the document has {size:,} bytes, and no room for the outbox's fields: shrink it"
    if len(id_bytes(candidate["_id"])) > _MAX_ID:
        return f"_id is over the limit of {_MAX_ID:,} bytes: shorten it"
    return None


def can_address(document_id: Any) -> bool:
    """An `_id` with invalid UTF-8 can be read, but no query can name it."""
    try:
        id_bytes(document_id)
    except (bson.errors.BSONError, UnicodeError):
        return False
    return True
