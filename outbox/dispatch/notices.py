"""The outbox's own events. Their ids derive from their cause, so each is published once."""

import json

from outbox.model.endpoint import Endpoint, Kind
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.store.catalog.circuits import CircuitChange
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.states import Notice

DELIVERY_FAILED = "outbox.delivery.failed"
ENDPOINT_DISABLED = "outbox.endpoint.disabled"
CIRCUIT_OPENED = "outbox.endpoint.circuit_opened"
ENDPOINT_RECOVERED = "outbox.endpoint.recovered"


def delivery_failed(delivery: DeliveryRow, endpoint: Endpoint | None) -> Notice:
    """It carries no `lastError`: that may be a handler's own text, which tenants must not see."""
    return _notice(
        DELIVERY_FAILED,
        delivery["tenant"],
        f"failed-{delivery['_id']}-{delivery['attempts']}",
        eventId=delivery["eventId"],
        routingKey=delivery["routingKey"],
        delivery=delivery["_id"],
        **_about(endpoint),
        reason=delivery["reason"],
    )


def endpoint_disabled(endpoint: Endpoint, announcement: str) -> Notice:
    return _notice(
        ENDPOINT_DISABLED,
        DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant,
        f"disabled-{endpoint.id}-{announcement}",
        **_about(endpoint),
        reason=endpoint.disabled_reason,
    )


def circuit_changed(endpoint: Endpoint, change: CircuitChange) -> Notice:
    return _notice(
        CIRCUIT_OPENED if change["opened"] else ENDPOINT_RECOVERED,
        DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant,
        f"circuit-{endpoint.id}-{change['id']}",
        **_about(endpoint),
    )


def _about(endpoint: Endpoint | None) -> dict[str, object]:
    """Tenants read notices, and only the administrator may know an endpoint for every tenant."""
    if endpoint is None or (endpoint.tenant == EVERY_TENANT and endpoint.kind != Kind.HANDLER):
        return {"endpoint": None}
    return {"endpoint": endpoint.name, **endpoint.notes}


def _notice(routing_key: str, tenant: str, cause: str, **facts: object) -> Notice:
    payload = json.dumps({"type": routing_key, "tenant": tenant, **facts})
    return Notice(tenant, f"outbox-{cause}", routing_key, payload)
