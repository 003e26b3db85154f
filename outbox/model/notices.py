"""The outbox's own events. Their ids derive from their cause, so each is published once."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from outbox.model.delivery import identity
from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint
from outbox.model.event import event_ref
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT

EVENT_FAILED = "outbox.event.failed"
DELIVERY_FAILED = "outbox.delivery.failed"
ENDPOINT_DISABLED = "outbox.endpoint.disabled"
CIRCUIT_OPENED = "outbox.endpoint.circuit_opened"
ENDPOINT_RECOVERED = "outbox.endpoint.recovered"


class Notice(NamedTuple):
    tenant: str
    event_id: str
    routing_key: str
    payload: str


def event_failed(event: Mapping[str, Any], origin: str, reason: str) -> Notice:
    """The event was never routed. Its tenant and its eventId may be what is malformed."""
    tenant, _ = event_ref({"eventId": "any", "tenant": event.get("tenant")}) or (DEFAULT_TENANT, "")
    _, event_id = event_ref(event) or (tenant, None)
    cause = f"failed-{identity(origin, event['_id'])}"
    return _notice(EVENT_FAILED, tenant, cause, eventId=event_id, reason=reason)


def delivery_failed(delivery: Mapping[str, Any], endpoint: Endpoint | None) -> Notice:
    """It carries no `lastError`: that may be a handler's own text, which tenants must not see."""
    return _notice(
        DELIVERY_FAILED,
        delivery["tenant"],
        f"{delivery['reason']}-{delivery['_id']}-{delivery['attempts']}",
        eventId=delivery["eventId"],
        routingKey=delivery["routingKey"],
        delivery=delivery["_id"],
        **_about(endpoint, delivery["tenant"]),
        reason=delivery["reason"],
    )


def endpoint_disabled(endpoint: Endpoint, announcement: str) -> Notice:
    tenant = DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant
    return _notice(
        ENDPOINT_DISABLED,
        tenant,
        f"disabled-{endpoint.id}-{announcement}",
        **_about(endpoint, tenant),
        reason=None if endpoint.is_hidden else endpoint.disabled_reason,
    )


def circuit_changed(endpoint: Endpoint, change: Mapping[str, Any]) -> Notice:
    tenant = DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant
    return _notice(
        CIRCUIT_OPENED if change["opened"] else ENDPOINT_RECOVERED,
        tenant,
        f"circuit-{endpoint.id}-{change['id']}",
        **_about(endpoint, tenant),
    )


def _about(endpoint: Endpoint | None, tenant: str) -> dict[str, object]:
    """A customer's token reads its tenant's notices, so they tell no more than the API would."""
    if endpoint is None or endpoint.is_hidden:
        return {"endpoint": None}
    has_notes = endpoint.kind in CUSTOMER_KINDS or tenant == DEFAULT_TENANT
    return {"endpoint": endpoint.name} | (endpoint.notes if has_notes else {})


def _notice(routing_key: str, tenant: str, cause: str, **facts: object) -> Notice:
    payload = json.dumps({"type": routing_key, "tenant": tenant, **facts})
    return Notice(tenant, f"outbox-{cause}", routing_key, payload)
