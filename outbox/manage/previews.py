"""Shows what a transform and a filter make of one event. Nothing is sent or stored."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from outbox.endpoints.filters import Budget, OverBudget, is_json, passed_over
from outbox.endpoints.options import KEYS, errors_about
from outbox.endpoints.transforms.renderers import TransformFailed, with_renderers
from outbox.errors import Conflict, InvalidInput
from outbox.manage.scope import Scope
from outbox.manage.token_rules import check_words
from outbox.manage.views import Preview
from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint
from outbox.model.event import Event, as_sent, parse_event
from outbox.model.fields import read_text
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, EVERY_TENANT
from outbox.model.payload import to_json
from outbox.model.topology import Binding
from outbox.routing import RoutingTable
from outbox.store.collections import Document
from outbox.store.events.browse import ERASED_AT

SAMPLE_KEY = "sample.event"

_WAIT_SECONDS = 2.0

_FILTER_STEPS = 2_000_000  # This many steps take about a second.

# A tenant's requests take turns within each purpose, so a slow preview holds up no event's page.
Purpose = Literal["preview", "view of a transformed event"]

_under_way: set[tuple[str, Purpose]] = set()
_turns = threading.Condition()


def stored_event(scope: Scope, document: Document) -> Event:
    if ERASED_AT in document:
        raise Conflict("this event's payload was erased: choose another event")
    return as_sent(parse_event(document, max_payload=scope.settings.max_payload))


def sample_event(scope: Scope, payload: object, routing_key: str) -> Event:
    """Text and bytes are the body as it is, and any other value is written as JSON."""
    routing_key = read_text("the routing key", routing_key)
    if isinstance(payload, str):
        payload = payload.encode(errors="backslashreplace")
    body = payload if isinstance(payload, bytes) else to_json(payload, "the payload")
    if len(body) > (limit := scope.settings.max_payload):
        raise InvalidInput(f"the payload has {len(body):,} bytes, over the limit of {limit:,}")
    tenant = DEFAULT_TENANT if scope.tenant == EVERY_TENANT else scope.tenant
    return Event(
        event_id="sample",
        routing_key=routing_key,
        body=body,
        tenant=tenant,
        created_at=scope.now(),
    )


def is_bound(
    scope: Scope,
    endpoint: Endpoint,
    event: Event,
    keys: Mapping[str, Iterable[str]] | None,
    *,
    is_sample: bool,
) -> bool:
    routes = scope.store.routes
    bindings = routes.bindings(event.tenant)
    if keys is not None:
        if keys.keys() - {DEFAULT_EXCHANGE}:
            scope.refuse_portal(f"use any exchange but {DEFAULT_EXCHANGE!r}")
        keys = {source: KEYS.checked(keys[source]) for source in keys}
        check_words(scope, [key for own in keys.values() for key in own])
        bindings = [one for one in bindings if one.endpoint != endpoint.id]
        to_tenant = endpoint.kind in CUSTOMER_KINDS and endpoint.tenant == event.tenant
        only = scope.store.event_types.keys() if scope.rights.portal else None
        bindings += [
            Binding(source, key, endpoint.id, only=only, to_tenant=to_tenant)
            for source in keys
            for key in keys[source]
        ]
    if scope.rights.portal and is_sample:
        # Samples would spell out the staff's bindings between exchanges.
        bindings = [one for one in bindings if one.exchange is None]
    table = RoutingTable(routes.exchanges(event.tenant), bindings)
    return endpoint.id in table.route(event.exchange, event.routing_key)


def preview(endpoint: Endpoint, event: Event, is_bound: bool | None) -> Preview:
    with _turn_of(endpoint.tenant, "preview"):
        try:
            matches = not passed_over(event.body, [endpoint], Budget(_FILTER_STEPS))
        except OverBudget:
            raise InvalidInput(
                "the filter needs too long for this body: preview a smaller one"
            ) from None
    reason = None
    if is_bound is False:
        reason = f"no binding leads its key {event.routing_key!r} from {event.exchange!r} here"
    elif not matches and is_json(event.body):
        reason = "the filter passes it over"
    elif not matches:
        reason = "its body is not valid JSON, which no filter matches"
    sent = transformed(endpoint, event, "preview")
    return Preview(matches, is_bound, reason, sent.content_type, sent.body.decode(errors="replace"))


def transformed(endpoint: Endpoint, event: Event, purpose: Purpose) -> Event:
    if not (template := endpoint.transform):
        return event
    with _turn_of(endpoint.tenant, purpose), errors_about("transform"):
        try:
            return with_renderers(
                lambda renderers: renderers.apply(event.tenant, template, event, purpose)
            )
        except TransformFailed as error:
            raise InvalidInput(f"the transform failed: {error}") from None


@contextmanager
def _turn_of(tenant: str, purpose: Purpose) -> Iterator[None]:
    turn = (tenant, purpose)
    with _turns:
        if not _turns.wait_for(lambda: turn not in _under_way, _WAIT_SECONDS):
            raise Conflict(f"another {purpose} of this tenant is under way: try again in a moment")
        _under_way.add(turn)
    try:
        yield
    finally:
        with _turns:
            _under_way.remove(turn)
            _turns.notify_all()
