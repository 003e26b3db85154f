"""Which deliveries may be sent again, and sending them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

from outbox.dispatch.settle import settle
from outbox.errors import Conflict, Forbidden, OutboxError
from outbox.manage.paging import MAX_LIMIT, batches
from outbox.manage.scope import Scope
from outbox.manage.views import Replayed, ReplayPreview
from outbox.model.delivery import IDENTITY_LENGTH, Reason, id_bytes
from outbox.model.endpoint import Endpoint
from outbox.model.names import Status
from outbox.store.deliveries.browse import DeliveryFilter, ReplayRow
from outbox.store.deliveries.rows import DeliveryRow, is_cancelled_by_staff

Rows = Sequence[ReplayRow | DeliveryRow]
# Why something is not sent again. `ReplayPreview` counts them under these names.
Obstacle = Literal["endpoint_deleted", "forbidden", "needs_force", "erased", "cancelled", "unbound"]

PREVIEW_CAP = 10_000

_SETTLE_LIMIT = 200
_REFUSALS = {
    "endpoint_deleted": "the delivery's endpoint was deleted: publish the event again instead",
    "forbidden": "only the administrator may replay to an endpoint of the deployment, or send "
    "what was cancelled for you",
    "needs_force": "the transactional handler has committed its writes for this already: "
    "use force to have them made a second time",
    "erased": "the event's payload was erased, so it cannot be sent: publish a new event",
    "cancelled": "the event's delivery was cancelled: to send it all the same, replay that "
    "delivery itself, or ask for cancelled ones to be included",
}


def refusal(obstacle: Obstacle) -> OutboxError:
    return (Forbidden if obstacle == "forbidden" else Conflict)(_REFUSALS[obstacle])


def obstacles(
    scope: Scope, rows: Rows, status: Status, force: bool = False, include_cancelled: bool = True
) -> list[Obstacle | None]:
    """Return for each of these deliveries, which are in `status`, what keeps it from a replay."""
    store, ids = scope.store, {row["endpoint"] for row in rows}
    endpoints = store.endpoints.load(ids, with_target=status is Status.DONE)
    events = [row["event"] for row in rows]
    erased = set(map(id_bytes, store.event_browser.erased_among(events) if rows else ()))

    def obstacle(row: ReplayRow | DeliveryRow) -> Obstacle | None:
        if found := _obstacle_at(scope, endpoints.get(row["endpoint"]), status, force):
            return found
        if id_bytes(row["event"]) in erased:
            return "erased"
        if _is_cancelled(row) and not include_cancelled:
            return "cancelled"
        return "forbidden" if scope.rights.portal and is_cancelled_by_staff(row) else None

    return list(map(obstacle, rows))


def reopen(scope: Scope, rows: Rows, status: Status, include_cancelled: bool) -> int:
    """`status` is the one that was authorised: a delivery that has left it is not touched."""
    deliveries, now = scope.store.deliveries, scope.now()
    if status is Status.PENDING:
        return deliveries.hasten_if_retrying([row["_id"] for row in rows], now)
    kept = scope.store.retention.keep([row["event"] for row in rows], now)
    ids = [row["_id"] for row in rows if row["_id"][:IDENTITY_LENGTH] in kept]
    return deliveries.replay_if_finished(
        ids, status, now, include_cancelled=include_cancelled, in_portal=scope.rights.portal
    )


def settle_now(scope: Scope) -> None:
    """Let the event's status follow now, rather than at the leader's next tick."""
    settle(scope.store, scope.now(), _SETTLE_LIMIT)


def not_after_now(scope: Scope, until: datetime | None) -> datetime:
    """A bulk replay leaves out what comes later, or steady traffic could keep it going."""
    end = scope.now() + timedelta(seconds=1)
    return min(until or end, end)


def replay_all(
    scope: Scope, wanted: DeliveryFilter, force: bool, include_cancelled: bool
) -> Iterator[Replayed]:
    """Replay each endpoint's deliveries in the order in which they were published."""
    store, status = scope.store, wanted.status or Status.FAILED
    wanted = replace(wanted, status=status, until=not_after_now(scope, wanted.until))
    ids = [wanted.endpoint_id] if wanted.endpoint_id else store.endpoints.ids(scope.tenant)
    named = store.endpoints.load(ids).values() if wanted.endpoint_id else ()
    for endpoint in named:
        if obstacle := _obstacle_at(scope, endpoint, status, force):
            raise refusal(obstacle)
    for id_ in (id_ for id_ in ids if id_ in wanted.visible):
        for batch in store.delivery_browser.batches(replace(wanted, endpoint_id=id_), MAX_LIMIT):
            rows = [row for row in batch if include_cancelled or not _is_cancelled(row)]
            replayed, refused = _replay(scope, rows, status, force, include_cancelled)
            yield Replayed(replayed, len(refused))


def replay_deliveries_of(
    scope: Scope, identity: str, status: Status, force: bool, include_cancelled: bool
) -> Replayed:
    """Replay one event's deliveries in `status`. If all are refused, the reason is raised."""
    wanted = replace(scope.delivery_filter(status), event_identity=identity)
    read = partial(scope.store.delivery_browser.page, wanted, limit=MAX_LIMIT)
    rows = [row for batch in batches(read) for row in batch]
    replayed, refused = _replay(scope, rows, status, force, include_cancelled)
    if refused and not replayed:
        raise refusal(refused[0])
    return Replayed(replayed, len(refused))


def preview_of(found: Sequence[Obstacle | None], *, is_exact: bool) -> ReplayPreview:
    counts = Counter[str](obstacle or "replayable" for obstacle in found)
    return ReplayPreview(**counts, is_exact=is_exact)


def _replay(
    scope: Scope, rows: Rows, status: Status, force: bool, include_cancelled: bool
) -> tuple[int, list[Obstacle]]:
    found = obstacles(scope, rows, status, force, include_cancelled)
    allowed = [row for row, obstacle in zip(rows, found, strict=True) if not obstacle]
    replayed = reopen(scope, allowed, status, include_cancelled) if allowed else 0
    return replayed, [obstacle for obstacle in found if obstacle]


def _obstacle_at(
    scope: Scope, endpoint: Endpoint | None, status: Status, force: bool
) -> Obstacle | None:
    if endpoint is None:
        return "endpoint_deleted"
    if not scope.controls(endpoint):
        return "forbidden"
    would_write_twice = status is Status.DONE and endpoint.target.get("transactional")
    return "needs_force" if would_write_twice and not force else None


def _is_cancelled(row: ReplayRow | DeliveryRow) -> bool:
    return row.get("reason") == Reason.CANCELLED
