"""An event as a portal sees it: only through its deliveries to the customer's own webhooks."""

from collections.abc import Sequence

from outbox.errors import InvalidInput
from outbox.manage import previews
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.scope import Scope
from outbox.manage.token_rules import locked_options
from outbox.model.endpoint import Endpoint
from outbox.model.event import is_test
from outbox.model.names import Status
from outbox.store.collections import Document
from outbox.store.deliveries.browse import DeliveryFilter
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.browse import ERASED_AT
from outbox.store.events.retention import identity_of


def as_seen(scope: Scope, event: Document) -> Document | None:
    """Return None if the event is hidden. Its stored outcome would tell of other endpoints."""
    if not scope.rights.portal:
        return event
    if not (deliveries := _deliveries_of(scope, event)):
        return None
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
    ids = {row["endpoint"] for row in _deliveries_of(scope, event)}
    if not (endpoints := scope.store.endpoints.load(ids).values()):
        raise scope.missing("event", str(event.get("eventId")))  # It was hidden just now.
    if all("transform" in locked_options(endpoint) for endpoint in endpoints):
        return min(endpoints, key=lambda endpoint: endpoint.name)
    return None


def as_sent(scope: Scope, event: Document, endpoint_name: str | None) -> Document:
    """Return the event with the body that the named endpoint gets, or that the caller may read."""
    endpoint = concealing_endpoint(scope, event)
    if endpoint_name is not None:
        endpoint = scope.endpoint(endpoint_name)
        if endpoint.id not in {row["endpoint"] for row in _deliveries_of(scope, event)}:
            raise scope.missing("delivery of this event to", endpoint_name)
        scope.require_control(endpoint, "see what is sent to")
    if endpoint is None or not endpoint.transform or ERASED_AT in event:
        return event
    try:
        sent = previews.transformed(endpoint, previews.stored_event(scope, event))
    except InvalidInput:  # Nothing is sent, and the error may quote what the transform leaves out.
        return event | {"payload": b""}
    return event | {"payload": sent.body, "contentType": sent.content_type, "headers": sent.headers}


def _deliveries_of(scope: Scope, event: Document) -> Sequence[DeliveryRow]:
    if not (identity := identity_of(event)):
        return ()
    visible = scope.visible_deliveries()
    wanted = DeliveryFilter(scope.tenant, event_identity=identity, visible=visible)
    return scope.store.delivery_browser.page(wanted, None, MAX_LIMIT).rows
