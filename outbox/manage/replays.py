"""Which deliveries and events may be sent again, and the walks that do it in bulk."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from itertools import islice

from outbox.dispatch.settle import settle
from outbox.errors import Conflict, Forbidden, InvalidInput, OutboxError
from outbox.manage.event_views import exchange_of, tenant_of
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.scope import Scope
from outbox.manage.views import Replayed, ReplayPreview
from outbox.model.delivery import IDENTITY_LENGTH, Reason, id_bytes
from outbox.model.endpoint import Endpoint
from outbox.model.names import Status
from outbox.routing import RoutingTable
from outbox.store.collections import Document
from outbox.store.deliveries.browse import DeliveryFilter, ReplayRow
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.browse import ERASED_AT, EventFilter

Progress = Callable[[Replayed], object]

PREVIEW_CAP = 10_000

_SETTLE_LIMIT = 200
_STAYS_CANCELLED = (
    "the event's delivery was cancelled: to send it all the same, replay that delivery itself, "
    "or ask for cancelled ones to be included"
)


def refusal(
    scope: Scope, endpoint: Endpoint | None, status: Status, force: bool
) -> OutboxError | None:
    if endpoint is None:
        return Conflict("the delivery's endpoint was deleted: publish the event again instead")
    if not scope.controls(endpoint):
        return for_the_administrator()
    if status is Status.DONE and endpoint.target.get("transactional") and not force:
        return Conflict(
            f"the transactional handler {endpoint.name!r} has committed its writes for this "
            "already: use force to have them made a second time"
        )
    return None


def for_the_administrator() -> Forbidden:
    return Forbidden("only the administrator may replay to an endpoint of the deployment")


def payload_erased() -> Conflict:
    return Conflict("the event's payload was erased, so it cannot be sent: publish a new event")


def reopen(
    scope: Scope, rows: Sequence[ReplayRow | DeliveryRow], status: Status, include_cancelled: bool
) -> int:
    """`status` is the one that was authorised: a delivery that has left it is not touched."""
    store, now = scope.store, scope.now()
    if status is Status.PENDING:
        return store.deliveries.hasten_if_retrying([row["_id"] for row in rows], now)
    kept = store.retention.keep([row["event"] for row in rows], now)
    ids = [row["_id"] for row in rows if row["_id"][:IDENTITY_LENGTH] in kept]
    return store.deliveries.replay_if_finished(
        ids, status, now, include_cancelled=include_cancelled
    )


def show_at_once(scope: Scope) -> None:
    """Let the event's status follow now, rather than at the leader's next tick."""
    settle(scope.store, scope.now(), _SETTLE_LIMIT)


def add_up(steps: Iterable[Replayed], progress: Progress | None) -> Replayed:
    total = Replayed()
    for step in steps:
        total = Replayed(total.replayed + step.replayed, total.skipped + step.skipped)
        if progress:
            progress(total)
    return total


def replay_all(
    scope: Scope, wanted: DeliveryFilter, force: bool, include_cancelled: bool
) -> Iterator[Replayed]:
    """Replay each endpoint's deliveries oldest first, which keeps each ordering key's order."""
    store, status = scope.store, wanted.status or Status.FAILED
    # Later deliveries are left out, or a busy endpoint could keep the replay going.
    end = scope.now() + timedelta(seconds=1)
    wanted = replace(wanted, status=status, until=min(wanted.until or end, end))
    ids = [wanted.endpoint_id] if wanted.endpoint_id else store.endpoint_catalog.ids(scope.tenant)
    ids = [endpoint_id for endpoint_id in ids if endpoint_id in wanted.visible]
    for start in range(0, len(ids), MAX_LIMIT):
        for endpoint in store.endpoints.load(ids[start : start + MAX_LIMIT]).values():
            refused = refusal(scope, endpoint, status, force)
            if refused and wanted.endpoint_id:
                raise refused
            of_endpoint = replace(wanted, endpoint_id=endpoint.id)
            for batch in store.delivery_browser.batches(of_endpoint, MAX_LIMIT):
                rows = [row for row in batch if include_cancelled or not _is_cancelled(row)]
                sendable = [] if refused else _not_erased(scope, rows)
                replayed = reopen(scope, sendable, status, include_cancelled) if sendable else 0
                yield Replayed(replayed, len(rows) - len(sendable))


def preview_replay(scope: Scope, wanted: DeliveryFilter, cap: int) -> ReplayPreview:
    found = scope.store.delivery_browser.failed(wanted, _check_cap(cap) + 1)
    rows = list(filter(wanted.failed_in_period, found[:cap]))
    endpoints = scope.store.endpoints.load({row["endpoint"] for row in rows}, with_target=False)
    existing = [row for row in rows if row["endpoint"] in endpoints]
    allowed = [row for row in existing if scope.controls(endpoints[row["endpoint"]])]
    sendable = _not_erased(scope, allowed)
    cancelled = sum(map(_is_cancelled, sendable))
    return ReplayPreview(
        replayable=len(sendable) - cancelled,
        cancelled=cancelled,
        endpoint_deleted=len(rows) - len(existing),
        forbidden=len(existing) - len(allowed),
        erased=len(allowed) - len(sendable),
        is_exact=len(found) <= cap,
    )


def replay_deliveries_of(
    scope: Scope, identity: str, status: Status, force: bool, include_cancelled: bool
) -> Replayed:
    """Replay one event's deliveries in `status`. If all are refused, the reason is raised."""
    store, after, visible = scope.store, None, scope.visible_deliveries()
    wanted = DeliveryFilter(scope.tenant, status, event_identity=identity, visible=visible)
    replayed = 0
    refusals: list[OutboxError] = []
    while True:
        rows, after = store.delivery_browser.page(wanted, after, MAX_LIMIT)
        endpoints = store.endpoints.load({row["endpoint"] for row in rows})
        allowed = []
        for row in rows:
            if _is_cancelled(row) and not include_cancelled:
                refusals.append(Conflict(_STAYS_CANCELLED))
            elif refused := refusal(scope, endpoints.get(row["endpoint"]), status, force):
                refusals.append(refused)
            else:
                allowed.append(row)
        replayed += reopen(scope, allowed, status, include_cancelled)
        if after is None:
            break
    if refusals and not replayed:
        raise refusals[0]
    return Replayed(replayed, len(refusals))


def may_reroute(scope: Scope) -> Callable[[Document], bool]:
    """A tenant's token must not replay to the deployment's endpoints through a new binding."""
    if not scope.restricted:
        return lambda event: True
    theirs = scope.store.endpoint_catalog.ids_of_deployment(scope.tenant)
    if not (theirs := theirs | scope.store.tenants.shared_endpoint_ids()):
        return lambda event: True
    route = todays_routes(scope)
    return lambda event: theirs.isdisjoint(route(event))


def todays_routes(scope: Scope) -> Callable[[Document], Collection[str]]:
    """Return a function that names the endpoints whose bindings match an event."""

    @cache
    def table(tenant: str) -> RoutingTable:
        routes = scope.store.routes
        return RoutingTable(routes.exchanges(tenant), routes.bindings(tenant))

    return lambda event: table(tenant_of(event)).route(
        exchange_of(event), str(event.get("routingKey", ""))
    )


def reroute_all(scope: Scope, wanted: EventFilter, only_bound: bool) -> Iterator[Replayed]:
    """Route UNROUTED events again, oldest first, which keeps the order of each ordering key."""
    allowed, route = may_reroute(scope), todays_routes(scope)
    for rows in _unrouted(scope, wanted):
        chosen = filter(route, rows) if only_bound else rows
        ids = [row["_id"] for row in chosen if ERASED_AT not in row and allowed(row)]
        if rows:
            yield Replayed(scope.store.events.reroute_if_unrouted(ids), len(rows) - len(ids))


def preview_reroute(scope: Scope, wanted: EventFilter, cap: int, only_bound: bool) -> ReplayPreview:
    allowed, batches = may_reroute(scope), _unrouted(scope, wanted)
    most = math.ceil(_check_cap(cap) / MAX_LIMIT)
    rows = [row for batch in islice(batches, most) for row in batch]
    kept = [row for row in rows if ERASED_AT not in row]
    bound = list(filter(todays_routes(scope), kept)) if only_bound else kept
    replayable = sum(map(allowed, bound))
    return ReplayPreview(
        replayable=replayable,
        unbound=len(kept) - len(bound),
        forbidden=len(bound) - replayable,
        erased=len(rows) - len(kept),
        is_exact=next(batches, None) is None,
    )


def _unrouted(scope: Scope, wanted: EventFilter) -> Iterator[list[Document]]:
    start, end = None, scope.now() + timedelta(seconds=1)
    wanted = replace(wanted, until=min(wanted.until or end, end))
    while True:
        rows, start = scope.store.event_browser.unrouted(wanted, start, MAX_LIMIT)
        yield rows
        if start is None:
            return


def _is_cancelled(row: ReplayRow | DeliveryRow) -> bool:
    return row.get("reason") == Reason.CANCELLED


def _not_erased(scope: Scope, rows: list[ReplayRow]) -> list[ReplayRow]:
    erased = scope.store.event_browser.erased_among([row["event"] for row in rows]) if rows else []
    ids = set(map(id_bytes, erased))
    return [row for row in rows if id_bytes(row["event"]) not in ids]


def _check_cap(cap: int) -> int:
    if type(cap) is not int or not 1 <= cap <= PREVIEW_CAP:
        raise InvalidInput(f"cap must be a whole number from 1 to {PREVIEW_CAP:,}")
    return cap
