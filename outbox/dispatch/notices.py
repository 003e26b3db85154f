"""Announcing failures and changes. Each cause keeps a mark until its notice is published."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime

from outbox.model import notices
from outbox.model.endpoint import Endpoint
from outbox.model.names import SYSTEM_EXCHANGE
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.states import DUPLICATE

log = logging.getLogger(__name__)

_BATCH = 100


def announce_failed_deliveries(
    store: Store, failed: Sequence[DeliveryRow], endpoints: Mapping[str, Endpoint], now: datetime
) -> None:
    new = []
    for row in failed:
        fields = {"eventId": row["eventId"], "tenant": row["tenant"]}
        log.warning("the delivery %s is FAILED: %s", row["_id"], row["reason"], extra=fields)
        if not row.get("system"):  # A notice about a notice could go on for ever.
            new.append(notices.delivery_failed(row, endpoints.get(row.get("endpoint", ""))))
    _publish(store, new, now)


def announce_failed_events(store: Store, settings: Settings, now: datetime) -> bool:
    """These events failed before routing, so no delivery's notice tells of them."""
    failed, new = store.retention.unannounced(_BATCH), []
    for event in failed:
        log.warning("the event with _id %.100r is FAILED: %s", event["_id"], event["lastError"])
        if event.get("exchange") != SYSTEM_EXCHANGE:
            reason = "duplicate" if event["lastError"] == DUPLICATE else "malformed"
            new.append(notices.event_failed(event, event["outbox"].get("origin", ""), reason))
    _publish(store, new, now)
    store.retention.mark_announced(failed)
    return len(failed) == _BATCH


def announce_disabled_endpoints(store: Store, settings: Settings, now: datetime) -> bool:
    disabled = store.circuits.unannounced(_BATCH)
    _publish(store, [notices.endpoint_disabled(*entry) for entry in disabled], now)
    for endpoint, announcement in disabled:
        store.circuits.mark_announced(endpoint.id, announcement)
    return len(disabled) == _BATCH


def announce_circuit_changes(store: Store, settings: Settings, now: datetime) -> bool:
    changed = store.circuits.unannounced_changes(_BATCH)
    for endpoint, changes in changed:
        _publish(store, [notices.circuit_changed(endpoint, one) for one in changes], now)
        store.circuits.mark_changes_announced(endpoint.id, changes)
    return len(changed) == _BATCH


def _publish(store: Store, new: Sequence[notices.Notice], now: datetime) -> None:
    erased = store.tenants.being_erased() if new else ()
    store.events.publish_notices([one for one in new if one.tenant not in erased], now)
