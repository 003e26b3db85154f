"""Finding the events that a caller may see. A portal sees one only through its own deliveries."""

from collections.abc import Sequence
from dataclasses import replace

from outbox.errors import Conflict, InvalidInput
from outbox.manage.event_views import NOT_DUE, is_withheld, tenant_of, time_in
from outbox.manage.paging import MAX_LIMIT, from_ref, read_period
from outbox.manage.scope import Scope
from outbox.manage.token_rules import locked_options
from outbox.model.customers import customers_id
from outbox.model.endpoint import Endpoint
from outbox.model.event import is_test
from outbox.model.fields import read_key, read_text
from outbox.model.names import DEFAULT_TENANT, Status
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.browse import EventFilter
from outbox.store.events.retention import identity_of


def event_filter(
    scope: Scope, status: Status | None, routing_key: str | None, since: object, until: object
) -> EventFilter:
    start, end = read_period(since, until)
    key = None if routing_key is None else read_text("the routing key", routing_key)
    return EventFilter(scope.tenant, status, key, since=start, until=end)


def find_event(
    scope: Scope, event_id: Key | None, ref: str | None, *, whole: bool = False
) -> Document:
    """Find the one event that a caller names. With `whole` it has its payload."""
    scope.require("read")
    events = scope.store.event_browser
    if ref is not None and event_id is None:
        name, row = ref, events.get(scope.tenant, from_ref(ref), whole=whole)
    elif ref is None and (name := read_key("the eventId", event_id) or ""):
        rows = [one for one in named(scope, name, EventFilter(scope.tenant)) if as_seen(scope, one)]
        if len(set(map(tenant_of, rows))) > 1:
            raise Conflict(f"several tenants have an event {name!r}: name the tenant")
        row = rows[0] if rows else None
        if row and whole:
            row = events.get(scope.tenant, row["_id"], whole=True)
    else:
        raise InvalidInput("name the event by either its eventId or its ref")
    if row is None or (row := as_seen(scope, row)) is None:
        raise scope.missing("event", name)
    if is_withheld(scope, row):
        return {field: value for field, value in row.items() if field not in ("payload", "headers")}
    return row


def task_events(scope: Scope, task_id: str) -> list[Document]:
    """Find the events of an enqueued task, one for each step, without their payloads."""
    events = scope.store.task_queries.events_of(scope.tenant, task_id)
    if len(set(map(tenant_of, events))) > 1:
        raise Conflict(f"several tenants have a task {task_id!r}: name the tenant")
    return events


def named(scope: Scope, name: str, wanted: EventFilter) -> list[Document]:
    """Find the events that were published with this id. A customer's token gets its own first."""
    ids = [name] if scope.tenant == DEFAULT_TENANT else [*dict.fromkeys((name, customers_id(name)))]
    if scope.is_customer and not scope.rights.portal:
        ids.reverse()
    return [row for one in ids for row in scope.store.event_browser.with_event_id(one, wanted)]


def as_seen(scope: Scope, event: Document) -> Document | None:
    """Return None if the event is hidden. Its stored outcome would tell of other endpoints."""
    if not scope.rights.portal:
        return event
    if not (deliveries := deliveries_of(scope, event)):
        return None
    if (not_before := time_in(event, "notBefore")) and not_before > scope.now():
        event = event | {NOT_DUE: True}
    statuses = {row["status"] for row in deliveries}
    if statuses - {Status.DONE, Status.FAILED}:
        return event | {"status": Status.ROUTED, "lastError": None, "finishedAt": None}
    return event | {
        "status": Status.FAILED if Status.FAILED in statuses else Status.DONE,
        "lastError": None,
        "finishedAt": max(row["finishedAt"] for row in deliveries),
    }


def concealing_endpoint(scope: Scope, event: Document) -> Endpoint | None:
    """If the customer gets this event only through transforms of the staff, return one of them."""
    if not scope.rights.portal or is_test(event.get("exchange"), event.get("routingKey")):
        return None
    ids = {row["endpoint"] for row in deliveries_of(scope, event)}
    if not (endpoints := scope.store.endpoints.load(ids).values()):
        raise scope.missing("event", str(event.get("eventId")))  # It was hidden just now.
    if all("transform" in locked_options(endpoint) for endpoint in endpoints):
        return min(endpoints, key=lambda endpoint: endpoint.name)
    return None


def deliveries_of(scope: Scope, event: Document) -> Sequence[DeliveryRow]:
    if not (identity := identity_of(event)):
        return ()
    wanted = replace(scope.delivery_filter(), event_identity=identity)
    return scope.store.delivery_browser.page(wanted, None, MAX_LIMIT).rows
