"""Reads all that a bulk replay reopens, in the order that ordering keys demand.

The indexes go by the time of an event's first claim, and an event can be claimed before an earlier
one of its key. Only `seq` tells the true order, so MongoDB has to sort.
"""

from collections.abc import Iterator

from pymongo.cursor import Cursor

from outbox.store.collections import Document, in_timed_batches

# The first batch comes only when every match has been read.
_SORT_TIMEOUT_SECONDS = 3600


def in_key_order(found: Cursor[Document], event_field: str, size: int) -> Iterator[list[Document]]:
    """Yield batches by `seq`, and then by the event's `_id`, which is in `event_field`."""
    with found.sort(["seq", event_field]).allow_disk_use(True).batch_size(size) as rows:
        yield from in_timed_batches(rows, size, _SORT_TIMEOUT_SECONDS)
