"""Lists deliveries in the order in which their events were published.

A delivery's id starts with the millisecond in which its event was received, and goes on with a
hash. So an index gives the milliseconds in order, and the deliveries of each are sorted here.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from bson import Timestamp

from outbox.model.delivery import id_bytes
from outbox.store.deliveries.browse import AFTER_ANY_ID, TIME_DIGITS, DeliveryFilter
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.paging import Position, RowPage, bad_cursor

ById = Callable[[DeliveryFilter, Position | None, int], RowPage[DeliveryRow]]

# If one millisecond has more deliveries than this, only each page of them is in order.
MOST_SORTED = 5000


def page_in_order(
    by_id: ById, wanted: DeliveryFilter, after: Position | None, limit: int
) -> RowPage[DeliveryRow]:
    """A position is the id below which to look, and perhaps the rank of the last row shown."""

    def rest_of_millisecond(below: str, most: int) -> RowPage[DeliveryRow]:
        return by_id(replace(wanted, since=_time_of(below)), [below], most)

    below, *shown = after or [AFTER_ANY_ID]
    if len(shown) > 1 or any(type(part) is not str for part in (below, *shown)):
        raise bad_cursor()
    rows, start = [], below
    if shown:
        # A millisecond that was begun in order must be ended so, even if more of it match now.
        begun = rest_of_millisecond(below, 1000 * MOST_SORTED).rows
        rows = [row for row in begun if _rank(row) < shown[0]]
        start = below[:TIME_DIGITS]
    found, rest = by_id(wanted, [start], max(1, limit - len(rows)))
    rows += found
    if rest and len(rest[0]) > TIME_DIGITS and len(rows) <= limit:
        others, is_too_many = rest_of_millisecond(rest[0], MOST_SORTED)
        if not is_too_many:
            rows, rest = rows + others, [rest[0][:TIME_DIGITS]]
    rows.sort(key=_rank, reverse=True)
    if len(rows) > limit:
        last = rows[limit - 1]
        rest = [min(below, last["_id"][:TIME_DIGITS] + AFTER_ANY_ID), _rank(last)]
    return RowPage(rows[:limit], rest)


def _rank(row: DeliveryRow) -> str:
    seq = row.get("seq")
    turn = seq.time << 32 | seq.inc if isinstance(seq, Timestamp) else 0
    event = id_bytes(row["event"])[:32].hex()
    return f"{row['_id'][:TIME_DIGITS]} {turn:016x} {event} {row['_id']}"


def _time_of(delivery_id: str) -> datetime:
    if len(delivery_id) < TIME_DIGITS:  # With fewer digits, a "millisecond" would span all time.
        raise bad_cursor()
    try:
        milliseconds = int(delivery_id[:TIME_DIGITS], 16)
        return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)
    except (ValueError, OverflowError):
        raise bad_cursor() from None
