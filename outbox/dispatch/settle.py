"""Following up on changed deliveries: the event's status, the next in line, and notices.

Every step may be repeated, by any process, at any time.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from outbox.delivery.recording import finish_sole_events
from outbox.dispatch.commands import RoutedEvent
from outbox.dispatch.notices import announce_failed_deliveries
from outbox.model.delivery import IDENTITY_LENGTH, Reason, id_bytes
from outbox.model.names import Status
from outbox.store import Store
from outbox.store.deliveries.queries import Tally
from outbox.store.deliveries.rows import DeliveryRow, lane_of
from outbox.store.events.states import PAST_ROUTING, EventClaim, StatusChange
from outbox.store.shards import EVERYTHING, EventRef, Partition

# These say nothing about the event, or are the operator's own word to go on.
_NEVER_BLOCK = (Reason.CANCELLED, Reason.UNSENDABLE, Reason.EXPIRED)
_ENDED = (Status.DONE, Status.FAILED)
_LATER = timedelta(seconds=1)


class Settled(NamedTuple):
    deliveries: int
    due: list[str]  # In these lanes a delivery became the head of its line, or was reopened.


def settle(
    store: Store, now: datetime, limit: int, which: Sequence[str] | Partition = EVERYTHING
) -> Settled:
    """Follow up on the changed deliveries with these ids, or on a partition's oldest."""
    changed = store.delivery_queries.unsettled(now, limit, which)
    if not changed:
        return Settled(0, [])
    blocking = _announce_failures(store, changed, now)
    ended = [row for row in changed if "headOf" in row and row["status"] in _ENDED]
    store.deliveries.release_heads([row for row in ended if row["_id"] not in blocking])
    # A replayed delivery goes before a later one of its key that is not due yet.
    if rejoined := {row["line"] for row in changed if "waitingIn" in row and "revision" in row}:
        store.deliveries.demote_if_untried(store.delivery_queries.overtaken_heads(rejoined), now)
    due = promote(store, {row["line"] for row in changed if "line" in row})
    # One without a revision has only just joined its line, so its event has nothing to follow yet.
    unfinished = _roll_up(store, [row for row in changed if "revision" in row], now)
    store.deliveries.mark_settled([row for row in changed if row["_id"] not in unfinished])
    return Settled(len(changed), list({*due, *(row["lane"] for row in changed if "lane" in row)}))


def promote(store: Store, lines: Collection[str]) -> set[str]:
    """Give each of these lines a head if it has none, and return the lanes of the new heads."""
    heads = store.delivery_queries.next_heads(lines)
    store.deliveries.promote_if_headless([row["_id"] for row in heads])
    return {lane_of(row["endpoint"], row["tenant"]) for row in heads}


def mark_routed(store: Store, events: Sequence[RoutedEvent], time: EventClaim) -> list[RoutedEvent]:
    """End the claims on events whose deliveries are stored. Returns those that are locked."""
    groups: dict[tuple[str, tuple[str, ...]], list[EventRef]] = defaultdict(list)
    for event in events:
        groups[event.token if event.filtered_by else "", event.filtered_by].append(event.ref)
    held: list[EventRef] = []
    for (token, filtered_by), refs in groups.items():
        if filtered_by:
            claim = time._replace(token=token)
            held += end_claims(store, refs, claim, Status.ROUTED, filtered_by)[1]
        else:
            write = partial(store.events.mark_routed_if_claimed, tokens={e.token for e in events})
            held += store.event_locks.write_skipping_locked(refs, write)[1]
    return [event for event in events if event.ref in held]


def end_claims(
    store: Store, events: list[EventRef], claim: EventClaim, status: Status, by: Sequence[str]
) -> tuple[int, list[EventRef]]:
    write = partial(store.events.end_if_claimed, claim=claim, status=status, filtered_by=by)
    return store.event_locks.write_skipping_locked(events, write)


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
    # The revision is read before the deliveries, so a write from an outdated count cannot match.
    states = store.event_queries.states([_ref(rows[0]) for rows in by_event.values()])
    tallies = store.delivery_queries.tallies(changed)
    changes: dict[tuple[bytes, str], StatusChange] = {}
    refs, later = [], []
    for identity, rows in by_event.items():
        if (state := states.get(identity)) is None:
            continue  # The event is gone, and retention will remove what it left.
        if state.status not in PAST_ROUTING:  # Its fan-out may be incomplete.
            later += rows
        elif tally := tallies.get(identity):
            change = StatusChange(state.revision, *outcome_of(tally), tally.dead > 0)
            changes[id_bytes(state.document_id), rows[0]["tenant"]] = change
            refs.append(_ref(rows[0]))
    # A worker that has finished such an event would end its delivery with no follow-up, and the
    # status written here would stand for ever. With a revision the delivery is settled again.
    if unrevised := [tally.open_sole for tally in tallies.values() if tally.open_sole]:
        store.deliveries.settle_again(unrevised, now)
    written, held = store.event_locks.write_skipping_locked(
        refs,
        lambda free: store.events.set_status_if_unchanged(
            [(one, changes[id_bytes(one.document_id), one.tenant]) for one in free], now
        ),
    )
    held_ids = {id_bytes(event.document_id) for event in held}
    later += [row for row in changed if id_bytes(row["event"]) in held_ids]
    store.deliveries.settle_later(later, now + _LATER)
    return {row["_id"] for row in (later if written else changed)}


def _ref(row: DeliveryRow) -> EventRef:
    return EventRef(row["event"], row["tenant"], row["eventId"])
