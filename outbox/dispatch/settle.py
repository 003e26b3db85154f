"""Following up on changed deliveries: the event's status, the next in line, and notices.

Every step may be repeated, by any process, at any time.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple

from outbox.delivery.recording import finish_sole_events
from outbox.dispatch.notices import announce_failed_deliveries
from outbox.model.delivery import IDENTITY_LENGTH, Reason, id_bytes
from outbox.model.names import Status
from outbox.store import Store
from outbox.store.deliveries.queries import Tally
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.locks import EventRef
from outbox.store.events.states import PAST_ROUTING, StatusChange

# These say nothing about the event, or are the operator's own word to go on.
_NEVER_BLOCK = (Reason.CANCELLED, Reason.UNSENDABLE, Reason.EXPIRED)
_ENDED = (Status.DONE, Status.FAILED)
_LATER = timedelta(seconds=1)


class Settled(NamedTuple):
    deliveries: int
    promoted: int  # This many became the head of their line, and can be claimed now.


def settle(store: Store, now: datetime, limit: int) -> Settled:
    changed = store.delivery_queries.unsettled(now, limit)
    if not changed:
        return Settled(0, 0)
    blocking = _announce_failures(store, changed, now)
    ended = [row for row in changed if "headOf" in row and row["status"] in _ENDED]
    store.deliveries.release_heads([row for row in ended if row["_id"] not in blocking])
    promoted = promote(store, {row["line"] for row in changed if "line" in row}, now)
    # One without a revision has only just joined its line, so its event has nothing to follow yet.
    unfinished = _roll_up(store, [row for row in changed if "revision" in row], now)
    store.deliveries.mark_settled([row for row in changed if row["_id"] not in unfinished])
    return Settled(len(changed), promoted)


def promote(store: Store, lines: Collection[str], now: datetime) -> int:
    """Give each of these lines a head if it has none, and return how many got one."""
    heads = store.delivery_queries.next_heads(lines) if lines else []
    store.deliveries.promote_if_headless(heads, now)
    return len(heads)


def outcome_of(tally: Tally) -> tuple[Status, str | None]:
    if tally.finished < tally.total:
        return Status.ROUTED, None
    if not tally.failed:
        return Status.DONE, None
    share = f"{tally.failed} of {tally.total} deliveries failed: " if tally.total > 1 else ""
    return Status.FAILED, f"{share}{tally.error}"


def _announce_failures(store: Store, changed: list[DeliveryRow], now: datetime) -> set[str]:
    """Returns the failed deliveries that must go on blocking their line."""
    ids = [
        row["_id"]
        for row in changed
        if row["status"] == Status.FAILED and row["reason"] != Reason.CANCELLED
    ]
    failed = [row for row in store.delivery_queries.read(ids) if row["status"] == Status.FAILED]
    named = {row["endpoint"] for row in failed if "endpoint" in row}
    endpoints = store.endpoints.load(named, with_target=False)
    announce_failed_deliveries(store, failed, endpoints, now)
    blockers = {id_ for id_, endpoint in endpoints.items() if endpoint.block_on_failure}
    may_block = [row for row in failed if row["reason"] not in _NEVER_BLOCK]
    return {row["_id"] for row in may_block if row["endpoint"] in blockers}


def _roll_up(store: Store, changed: list[DeliveryRow], now: datetime) -> set[str]:
    """Bring the events' statuses up to date. Returns the deliveries that need another try."""
    simple = {r["_id"]: _ref(r) for r in changed if r.get("sole") and r["status"] == Status.DONE}
    if simple and finish_sole_events(store, simple, now):
        changed = [row for row in changed if row["_id"] not in simple]
    if not changed:
        return set()
    by_event: dict[str, list[DeliveryRow]] = defaultdict(list)
    for row in changed:
        by_event[row["_id"][:IDENTITY_LENGTH]].append(row)
    event_ids = [rows[0]["event"] for rows in by_event.values()]
    # The revision is read before the deliveries, so a write from an outdated count cannot match.
    states = store.event_queries.states(event_ids)
    tallies = store.delivery_queries.tallies(event_ids)
    changes: dict[bytes, StatusChange] = {}
    refs, later = [], []
    for identity, rows in by_event.items():
        if (state := states.get(identity)) is None:
            continue  # The event is gone, and retention will remove what it left.
        if state.status not in PAST_ROUTING:  # Its fan-out may be incomplete.
            later += rows
        elif tally := tallies.get(identity):
            change = StatusChange(state.revision, *outcome_of(tally), tally.dead > 0)
            changes[id_bytes(state.document_id)] = change
            refs.append(_ref(rows[0]))
    # A worker that has finished such an event would end its delivery with no follow-up, and the
    # status written here would stand for ever. With a revision the delivery is settled again.
    if unrevised := [tally.open_sole for tally in tallies.values() if tally.open_sole]:
        store.deliveries.settle_again(unrevised, now)
    written, held = store.event_locks.write_around(
        refs,
        lambda ids: store.events.set_status_if_unchanged(
            [(id_, changes[id_bytes(id_)]) for id_ in ids], now
        ),
    )
    held_ids = {id_bytes(event.document_id) for event in held}
    later += [row for row in changed if id_bytes(row["event"]) in held_ids]
    store.deliveries.settle_later(later, now + _LATER)
    return {row["_id"] for row in (later if written else changed)}


def _ref(row: DeliveryRow) -> EventRef:
    return EventRef(row["event"], row["tenant"], row["eventId"])
