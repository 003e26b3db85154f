"""Following up on changed deliveries: the event's status, the next in line, and notices.

Every step may be repeated, by any process, at any time.
"""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from outbox.dispatch import notices
from outbox.model.delivery import IDENTITY_LENGTH, TOKEN_LENGTH, Reason
from outbox.model.names import Status
from outbox.store import Store
from outbox.store.deliveries.queries import Tally
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.states import PAST_ROUTING

_ANNOUNCED = (Reason.EXHAUSTED, Reason.CRASHED, Reason.REJECTED)
# These say nothing about the event, or are the operator's own word to go on.
_NEVER_BLOCK = (Reason.CANCELLED, Reason.UNSENDABLE, Reason.EXPIRED)
_LATER = timedelta(seconds=1)


class Settled(NamedTuple):
    deliveries: int
    promoted: int  # became the head of their line, and can be claimed now


def settle(store: Store, now: datetime, limit: int) -> Settled:
    changed = store.delivery_queries.unsettled(now, limit)
    if not changed:
        return Settled(0, 0)
    blocking = _announce_failures(store, changed, now)
    promoted = _advance_lines(store, changed, blocking, now)
    # One without a revision has only just joined its line: its event has nothing to follow yet.
    unfinished = _roll_up(store, [delivery for delivery in changed if "revision" in delivery], now)
    store.deliveries.mark_settled([d for d in changed if d["_id"] not in unfinished])
    return Settled(len(changed), promoted)


def _announce_failures(store: Store, changed: list[DeliveryRow], now: datetime) -> set[str]:
    """Returns the failed deliveries that must go on blocking their line."""
    failed = [d["_id"] for d in changed if d["status"] == Status.FAILED and _needs_a_look(d)]
    deliveries = [d for d in store.delivery_queries.read(failed) if d["status"] == Status.FAILED]
    endpoints = store.endpoints.load({d["endpoint"] for d in deliveries}, with_target=False)
    # A notice about a notice could go on for ever.
    announced = [d for d in deliveries if d["reason"] in _ANNOUNCED and not d.get("system")]
    store.events.publish_notices(
        [notices.delivery_failed(d, endpoints.get(d["endpoint"])) for d in announced], now
    )
    blockers = {id_ for id_, endpoint in endpoints.items() if endpoint.block_on_failure}
    return {d["_id"] for d in deliveries if d["endpoint"] in blockers}


def _needs_a_look(delivery: DeliveryRow) -> bool:
    return delivery["reason"] not in _NEVER_BLOCK


def _advance_lines(
    store: Store, changed: list[DeliveryRow], blocking: set[str], now: datetime
) -> int:
    lines = {delivery["line"] for delivery in changed if "line" in delivery}
    if not lines:
        return 0
    ended = [d for d in changed if "headOf" in d and d["status"] in (Status.DONE, Status.FAILED)]
    store.deliveries.release_heads([d for d in ended if d["_id"] not in blocking])
    heads = store.delivery_queries.next_heads(lines)
    store.deliveries.promote_if_headless(heads, now)
    return len(heads)


def _roll_up(store: Store, changed: list[DeliveryRow], now: datetime) -> set[str]:
    """Bring the events' statuses up to date. Returns the deliveries that need another try."""
    simple = [d for d in changed if d.get("sole") and d["status"] == Status.DONE]
    if simple and store.events.finish_if_untouched(
        [d["event"] for d in simple], {d["_id"][:TOKEN_LENGTH] for d in simple}, now
    ):
        changed = [d for d in changed if not (d.get("sole") and d["status"] == Status.DONE)]
    if not changed:
        return set()
    by_event: dict[str, list[DeliveryRow]] = defaultdict(list)
    for delivery in changed:
        by_event[delivery["_id"][:IDENTITY_LENGTH]].append(delivery)
    event_ids = [deliveries[0]["event"] for deliveries in by_event.values()]
    # The revision is read before the deliveries, so a write from an outdated count cannot match.
    states = store.event_queries.states(event_ids)
    tallies = store.delivery_queries.tallies(event_ids)
    statuses: dict[tuple[int, Status, str | None], list[Any]] = defaultdict(list)
    orphans: list[DeliveryRow] = []
    early: list[DeliveryRow] = []
    for identity, deliveries in by_event.items():
        if (state := states.get(identity)) is None:
            orphans += deliveries
        elif state.status not in PAST_ROUTING:  # its fan-out may be incomplete
            early += deliveries
        elif identity in tallies:
            statuses[state.revision, *outcome_of(tallies[identity])].append(state.document_id)
    store.deliveries.mark_orphaned(orphans, now)
    store.deliveries.settle_later(early, now + _LATER)
    written = store.events.set_status_if_unchanged(statuses, now)
    return {delivery["_id"] for delivery in (early if written else changed)}


def outcome_of(tally: Tally) -> tuple[Status, str | None]:
    if tally.finished < tally.total:
        return Status.ROUTED, None
    if not tally.failed:
        return Status.DONE, None
    share = f"{tally.failed} of {tally.total} deliveries failed: " if tally.total > 1 else ""
    return Status.FAILED, f"{share}{tally.error}"
