"""Which deliveries and events may be sent again, and the walks that do it in bulk."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta

from outbox.dispatch.settle import settle
from outbox.errors import Conflict, Forbidden, OutboxError
from outbox.manage.event_views import summary
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.scope import Scope
from outbox.manage.views import EventInfo, Replayed
from outbox.model.endpoint import Endpoint
from outbox.model.names import Status
from outbox.routing import RoutingTable
from outbox.store.deliveries.browse import DeliveryFilter
from outbox.store.events.browse import EventFilter

Progress = Callable[[Replayed], object]

_SETTLE_LIMIT = 200


def refusal(
    scope: Scope, endpoint: Endpoint | None, status: Status, force: bool
) -> OutboxError | None:
    if endpoint is None:
        return Conflict("the delivery's endpoint was deleted: publish the event again instead")
    if not scope.controls(endpoint):
        return Forbidden("only the administrator may replay to an endpoint of the deployment")
    if status is Status.DONE and endpoint.target.get("transactional") and not force:
        return Conflict(
            f"the transactional handler {endpoint.name!r} has committed its writes for this "
            "already: use force to have them made a second time"
        )
    return None


def reopen(scope: Scope, ids: list[str], status: Status) -> int:
    """`status` is the one that was authorised: a delivery that has left it is not touched."""
    if status is Status.PENDING:
        return scope.store.deliveries.hasten_if_retrying(ids, scope.now())
    return scope.store.deliveries.replay_if_finished(ids, status, scope.now())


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


def replay_all(scope: Scope, wanted: DeliveryFilter, force: bool) -> Iterator[Replayed]:
    """Replay each endpoint's deliveries oldest first, which keeps each ordering key's order."""
    store, status = scope.store, wanted.status or Status.FAILED
    # Later deliveries are left out, or a busy endpoint could keep the replay going.
    end = scope.now() + timedelta(seconds=1)
    wanted = replace(wanted, status=status, until=min(wanted.until or end, end))
    ids = [wanted.endpoint_id] if wanted.endpoint_id else store.endpoint_catalog.ids(scope.tenant)
    for start in range(0, len(ids), MAX_LIMIT):
        for endpoint in store.endpoints.load(ids[start : start + MAX_LIMIT]).values():
            refused = refusal(scope, endpoint, status, force)
            if refused and wanted.endpoint_id:
                raise refused
            for batch in store.delivery_browser.batches(
                replace(wanted, endpoint_id=endpoint.id), MAX_LIMIT
            ):
                if refused:
                    yield Replayed(skipped=len(batch))
                else:
                    yield Replayed(reopen(scope, batch, status))


def replay_deliveries_of(scope: Scope, identity: str, status: Status, force: bool) -> Replayed:
    """Replay one event's deliveries in `status`. If all are refused, the reason is raised."""
    store, after = scope.store, None
    wanted = DeliveryFilter(scope.tenant, status, event_identity=identity)
    replayed, refusals = 0, []
    while True:
        rows, after = store.delivery_browser.page(wanted, after, MAX_LIMIT)
        endpoints = store.endpoints.load({row["endpoint"] for row in rows})
        allowed = []
        for row in rows:
            if refused := refusal(scope, endpoints.get(row["endpoint"]), status, force):
                refusals.append(refused)
            else:
                allowed.append(row["_id"])
        replayed += reopen(scope, allowed, status)
        if after is None:
            break
    if refusals and not replayed:
        raise refusals[0]
    return Replayed(replayed, len(refusals))


def may_reroute(scope: Scope) -> Callable[[EventInfo], bool]:
    """A tenant's token must not replay to the deployment's endpoints through a new binding."""
    if not scope.restricted or not (
        theirs := scope.store.endpoint_catalog.ids_of_deployment(scope.tenant)
    ):
        return lambda event: True
    routes = scope.store.routes
    table = RoutingTable(routes.exchanges(scope.tenant), routes.bindings(scope.tenant))
    return lambda event: theirs.isdisjoint(table.route(event.exchange, event.routing_key or ""))


def reroute_all(scope: Scope, wanted: EventFilter) -> Iterator[Replayed]:
    """Route UNROUTED events again, oldest first, which keeps the order of each ordering key."""
    store, start, allowed = scope.store, None, may_reroute(scope)
    end = scope.now() + timedelta(seconds=1)
    wanted = replace(wanted, until=min(wanted.until or end, end))
    while True:
        rows, start = store.event_browser.unrouted(wanted, start, MAX_LIMIT)
        ids = [row["_id"] for row in rows if allowed(summary(row, restricted=False))]
        if rows:
            yield Replayed(store.events.reroute_if_unrouted(ids), len(rows) - len(ids))
        if start is None:
            return
