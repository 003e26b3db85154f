"""Backfills walk the retained events by time of receipt, and route them as they would be today.

A delivery's id derives from its event and its endpoint, so any process may repeat a step.
"""

import time
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from outbox.endpoints.filters import passed_over
from outbox.errors import InvalidEvent
from outbox.model.delivery import IDENTITY_LENGTH, id_bytes, identity
from outbox.model.endpoint import Endpoint
from outbox.model.event import parse_event
from outbox.model.names import SYSTEM_EXCHANGE, TEST_KEY_PREFIX, Status
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.routing import RoutingTable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.deliveries.rows import DeliveryRow, Routable, new_delivery
from outbox.store.events.states import PAST_ROUTING

WINDOW = 500
# A backfill waits while its endpoint has this many deliveries due, so new events still get by.
MAX_BACKLOG = 2000

_BACKFILLS_IN_A_CALL = 10
_TURN_SECONDS = 0.1
_LOADED_TOGETHER = 25


def advance_backfills(store: Store, settings: Settings, now: datetime) -> bool:
    """Give some backfills a short turn each. Returns whether any of them got further."""
    running = store.backfills.running(_BACKFILLS_IN_A_CALL)
    return sum(_Turn(store, settings, endpoint, now).take() for endpoint in running) > 0


class _Turn:
    def __init__(self, store: Store, settings: Settings, endpoint: Endpoint, now: datetime) -> None:
        self._store, self._settings, self._endpoint, self._now = store, settings, endpoint, now
        self._backfills = store.backfills
        self._state = dict(endpoint.backfill or {})
        self._table = cache(self._read_table)

    def take(self) -> bool:
        endpoint, backfills = self._endpoint, self._backfills
        try:
            return not backfills.has_backlog(endpoint.id, MAX_BACKLOG, self._now) and self._walk()
        finally:  # One that fails also goes to the back of the queue.
            backfills.save_if_unchanged(endpoint, self._state)

    def _read_table(self, tenant: str) -> RoutingTable:
        """A binding that the staff add later must not open its history to a customer's backfill."""
        routes = self._store.routes
        bindings = routes.bindings(tenant)
        if "byPortal" in self._state:
            bindings = [one for one in bindings if one.exchange or one.only is not None]
        return RoutingTable(routes.exchanges(tenant), bindings)

    def _walk(self) -> bool:
        """`end` and `last` mark the place inside a window that takes several turns."""
        state, tenant, backfills = self._state, self._endpoint.tenant, self._backfills
        start = state["reached"]
        end = state.get("end") or backfills.window_end(tenant, start, state["until"], WINDOW)
        rows = backfills.window(tenant, start, end, state["until"])
        if any(row.get("status") == Status.CLAIMED for row in rows):
            return False  # it is being routed, perhaps by the bindings as they were before
        names = [identity(row["outbox"]["origin"], row["_id"]) for row in rows]
        done = names.index(state["last"]) + 1 if state.get("last") in names else 0
        done += self._deliver(rows[done:])
        if done < len(rows):
            state |= {"end": end, "last": names[done - 1]}
        else:
            state |= {"reached": end, "end": None, "last": None}
            state["finishedAt"] = self._now if end >= state["until"] else None
        return True

    def _deliver(self, rows: Sequence[Document]) -> int:
        """Make the deliveries of as many events as fit in the turn, and return their number."""
        deadline, new, count = time.monotonic() + _TURN_SECONDS, [], 0
        loaded: dict[bytes, Document] = {}
        for count, row in enumerate(rows, 1):
            if count % _LOADED_TOGETHER == 1:
                ahead = rows[count - 1 : count - 1 + _LOADED_TOGETHER]
                found = self._backfills.events([one["_id"] for one in ahead if _is_routed(one)])
                loaded = {id_bytes(document["_id"]): document for document in found}
            document = loaded.get(id_bytes(row["_id"]))
            if document and (delivery := self._delivery(document)):
                new.append(delivery)
            if time.monotonic() > deadline:
                break
        new = self._backfills.not_yet_stored(new)
        if self._endpoint.portal:  # Its customer can subscribe it to more, whoever began this.
            new = self._backfills.not_cancelled_by_staff(new)
        kept = self._store.retention.keep([row["event"] for row in new], self._now)
        new = [row for row in new if row["_id"][:IDENTITY_LENGTH] in kept]
        # Inserted as unsettled, so that each event is reopened even if this process dies now.
        existing = self._store.deliveries.insert_if_new(new)
        self._state["examined"] += count
        self._state["created"] += len(new) - len(existing)
        return count

    def _delivery(self, document: Document) -> DeliveryRow | None:
        if "payloadErasedAt" in document or not _is_routed(document):
            return None
        try:
            event = parse_event(document, max_payload=self._settings.max_payload)
        except InvalidEvent:
            return None
        endpoint = self._endpoint
        if (
            (event.expires_at and event.expires_at <= self._now)
            or (event.exchange == SYSTEM_EXCHANGE and event.routing_key.startswith(TEST_KEY_PREFIX))
            or event.exchange == TASKS_EXCHANGE  # Release 0.1 let an exchange have that name.
            or endpoint.id not in self._table(event.tenant).reach(event).endpoint_ids
            or passed_over(event.body, [endpoint])
        ):
            return None
        copied: dict[str, Any] = {
            name: getattr(event, name) for name in Routable._fields if hasattr(event, name)
        }
        name = identity(document["outbox"]["origin"], document["_id"])
        routable = Routable(document["_id"], name, document.get("seq"), False, **copied)
        row = new_delivery(routable, endpoint.id, self._now, sole=False)
        row.update({"settleAt": self._now, "revision": 1})
        return row


def _is_routed(row: Document) -> bool:
    """A pending event will meet today's bindings anyway. A duplicate has no eventId of ours."""
    return row.get("status") in PAST_ROUTING and "eventId" in row["outbox"]
