"""The outbox's own events. Their ids derive from their cause, so each is published once."""

import json

from outbox.model.endpoint import Endpoint
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.states import Notice

DELIVERY_FAILED = "outbox.delivery.failed"
ENDPOINT_DISABLED = "outbox.endpoint.disabled"


def delivery_failed(delivery: DeliveryRow, endpoint: Endpoint | None) -> Notice:
    """It carries no `lastError`: that may be a handler's own text, which tenants must not see."""
    return _notice(
        DELIVERY_FAILED,
        delivery["tenant"],
        f"failed-{delivery['_id']}-{delivery['attempts']}",
        eventId=delivery["eventId"],
        routingKey=delivery["routingKey"],
        delivery=delivery["_id"],
        endpoint=endpoint.name if endpoint else None,
        reason=delivery["reason"],
    )


def endpoint_disabled(endpoint: Endpoint, announcement: str) -> Notice:
    return _notice(
        ENDPOINT_DISABLED,
        DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant,
        f"disabled-{endpoint.id}-{announcement}",
        endpoint=endpoint.name,
        reason=endpoint.disabled_reason,
    )


def _notice(routing_key: str, tenant: str, cause: str, **facts: object) -> Notice:
    payload = json.dumps({"type": routing_key, "tenant": tenant, **facts})
    return Notice(tenant, f"outbox-{cause}", routing_key, payload)
