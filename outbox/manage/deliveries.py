"""Finding, replaying and cancelling deliveries: `admin.deliveries`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from functools import partial

from outbox.errors import Conflict
from outbox.manage import replays
from outbox.manage.endpoints import is_held
from outbox.manage.events import find_event, page_by_id
from outbox.manage.paging import (
    DEFAULT_LIMIT,
    page_of,
    read_cursor,
    read_period,
    read_status,
    to_ref,
)
from outbox.manage.scope import Scope
from outbox.manage.token_rules import shown_error
from outbox.manage.views import AttemptInfo, DeliveryInfo, Page, Replayed, ReplayPreview, Waiting
from outbox.model.delivery import Reason, id_bytes
from outbox.model.endpoint import Endpoint
from outbox.model.fields import read_text
from outbox.model.names import Status
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.deliveries.browse import STATUSES, DeliveryFilter
from outbox.store.deliveries.listing_order import page_in_order
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.erasure import HARMLESS_ERRORS
from outbox.store.events.retention import identity_of
from outbox.store.monitoring.backlog import Count
from outbox.store.monitoring.series import LIVE_CAP

REPLAYABLE = (Status.FAILED, Status.DONE, Status.PENDING)


class Deliveries:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def get(self, delivery_id: str) -> DeliveryInfo:
        return self._views([self._find(delivery_id)[0]])[0]

    def list(
        self,
        *,
        status: str | None = None,
        endpoint: str | None = None,
        event_id: Key | None = None,
        event_ref: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[DeliveryInfo]:
        """List deliveries, newest first.

        The period bounds when they failed if `status` is FAILED, else when their event came.
        """
        scope = self._scope
        after = read_cursor(cursor, limit)
        wanted = self._filter(read_status(status, STATUSES), endpoint, since, until)
        if event_id is not None or event_ref is not None:
            if not (identity := identity_of(find_event(scope, event_id, event_ref))):
                return Page((), None)
            wanted = replace(wanted, event_identity=identity)
        found = page_in_order(partial(page_by_id, scope), wanted, after, limit)
        return page_of(self._views(found.rows), found.next)

    def attempts(
        self, delivery_id: str, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT
    ) -> Page[AttemptInfo]:
        """List a delivery's attempts, newest first."""
        scope = self._scope
        after = read_cursor(cursor, limit)
        endpoint = self._find(delivery_id)[1]
        found = scope.store.delivery_browser.attempts(delivery_id, after, limit)
        rows = (
            row | {"error": shown_error(scope, endpoint, row.get("error"))} for row in found.rows
        )
        shown = scope.controls(endpoint)
        return page_of((attempt_view(scope, row, shown) for row in rows), found.next)

    def blocker(self, delivery_id: str) -> DeliveryInfo | None:
        """Return the earlier delivery of its ordering key that this one waits behind."""
        line = self._find(delivery_id)[0].get("waitingIn")
        head = self._scope.store.delivery_browser.head_of(line) if line else None
        return self._views([head])[0] if head else None

    def waiting_behind(self, delivery_id: str) -> Count:
        """Count the later deliveries of its ordering key, if it is the one that they wait for."""
        self._find(delivery_id)
        found = self._scope.store.stats.health.waiting_behind(delivery_id, LIVE_CAP)
        return Count(found, "exact" if found < LIVE_CAP else "at_least")

    def replay(self, delivery_id: str, *, force: bool = False) -> DeliveryInfo:
        """Send a finished delivery again, or one that waits for a retry now.

        This sends even a cancelled one. Repeating a DONE delivery to a transactional handler
        needs `force`.
        """
        scope = self._scope
        scope.require("manage")
        row, endpoint = self._find(delivery_id)
        status, cancelled = Status(row["status"]), row.get("reason") == Reason.CANCELLED
        if refused := replays.refusal(scope, endpoint, status, force):
            raise refused
        if scope.store.event_browser.erased_among([row["event"]]):
            raise replays.payload_erased()
        with self._audited("delivery.replayed", row, endpoint):
            if status not in REPLAYABLE or not replays.reopen(scope, [row], status, cancelled):
                raise Conflict(
                    f"the delivery is {self._state(delivery_id)}: only one that has finished, or "
                    "waits for a retry, can be replayed"
                )
        replays.show_at_once(scope)
        return self.get(delivery_id)

    def replay_matching(
        self,
        *,
        status: str = "FAILED",
        endpoint: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        force: bool = False,
        include_cancelled: bool = False,
        progress: replays.Progress | None = None,
    ) -> Replayed:
        """Replay every matching delivery. `progress` gets the totals after each batch.

        Deliveries that an operator cancelled stay cancelled, unless `include_cancelled` is set.
        """
        scope = self._scope
        scope.require("manage")
        wanted = self._filter(read_status(status, REPLAYABLE), endpoint, since, until)
        asked: dict[str, object] = {"since": wanted.since, "until": wanted.until}
        asked |= {"includeCancelled": True} if include_cancelled else {}
        scope.record("deliveries.replayed", endpoint or "", status=wanted.status, **asked)
        steps = replays.replay_all(scope, wanted, force, include_cancelled)
        return replays.add_up(steps, progress)

    def preview_replay(
        self,
        *,
        endpoint: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        cap: int = replays.PREVIEW_CAP,
    ) -> ReplayPreview:
        """Count what `replay_matching` would do with up to `cap` FAILED deliveries."""
        wanted = self._filter(Status.FAILED, endpoint, since, until)
        return replays.preview_replay(self._scope, wanted, cap)

    def cancel(self, delivery_id: str) -> DeliveryInfo:
        """Fail a waiting delivery, or let a FAILED one stop blocking its ordering key."""
        scope = self._scope
        scope.require("manage")
        row, endpoint = self._find(delivery_id)
        scope.require_control(endpoint, "cancel a delivery to")
        with self._audited("delivery.cancelled", row, endpoint):
            if not scope.store.deliveries.cancel_unless_running([delivery_id], scope.now()):
                raise Conflict(
                    f"the delivery is {self._state(delivery_id)}: one that is being sent or has "
                    "finished cannot be cancelled"
                )
        replays.show_at_once(scope)
        return self.get(delivery_id)

    def _audited(
        self, action: str, row: DeliveryRow, endpoint: Endpoint | None
    ) -> AbstractContextManager[object]:
        owner = self._scope.for_tenant(row["tenant"])
        name = endpoint.name if endpoint else None
        return owner.audited(action, row["_id"], eventId=row["eventId"], endpoint=name)

    def _find(self, delivery_id: str) -> tuple[DeliveryRow, Endpoint | None]:
        scope = self._scope
        scope.require("read")
        row = scope.store.delivery_browser.get(
            scope.tenant, read_text("the delivery's id", delivery_id)
        )
        if row is None or row["endpoint"] not in scope.visible_deliveries():
            raise scope.missing("delivery", delivery_id)
        return row, scope.store.endpoints.load([row["endpoint"]]).get(row["endpoint"])

    def _state(self, delivery_id: str) -> str:
        delivery = self.get(delivery_id)
        return f"{delivery.status} ({delivery.waiting})" if delivery.waiting else delivery.status

    def _filter(
        self, status: Status | None, endpoint: str | None, since: object, until: object
    ) -> DeliveryFilter:
        scope = self._scope
        scope.require("read")
        start, end = read_period(since, until)
        endpoint_id = None if endpoint is None else scope.endpoint(endpoint, or_shared=True).id
        wanted = DeliveryFilter(
            scope.tenant,
            status,
            endpoint_id,
            since=start,
            until=end,
            visible=scope.visible_deliveries(),
        )
        if status is Status.FAILED:  # Its event may have come at any time before it failed.
            return replace(wanted, since=None, failed_since=start, failed_until=end)
        return wanted

    def _views(self, rows: Sequence[DeliveryRow]) -> Sequence[DeliveryInfo]:
        ids = {row["endpoint"] for row in rows}
        endpoints = self._scope.store.endpoints.load(ids, with_target=False)
        now, events = self._scope.now(), self._scope.store.event_browser
        failed = [row["event"] for row in rows if row["status"] == Status.FAILED]
        erased = set(map(id_bytes, events.erased_among(failed) if failed else ()))
        return [
            self._view(row, endpoints.get(row["endpoint"]), now, id_bytes(row["event"]) in erased)
            for row in rows
        ]

    def _view(
        self, row: DeliveryRow, endpoint: Endpoint | None, now: datetime, is_erased: bool
    ) -> DeliveryInfo:
        status, error = (
            Status(row["status"]),
            shown_error(self._scope, endpoint, row.get("lastError")),
        )
        return DeliveryInfo(
            id=row["_id"],
            tenant=row["tenant"],
            event_id=row["eventId"],
            event_ref=to_ref(row["event"]),
            routing_key=row["routingKey"],
            ordering_key=row["line"].split(":", 2)[2] if "line" in row else None,
            endpoint_id=row["endpoint"],
            endpoint=endpoint.name if endpoint else None,
            endpoint_tenant=endpoint.tenant if endpoint else None,
            status=status,
            waiting=_waiting(row, endpoint, now) if status is Status.PENDING else None,
            blocks_key=status is Status.FAILED and "headOf" in row and "settleAt" not in row,
            replayable=status is Status.FAILED
            and not (is_erased or replays.refusal(self._scope, endpoint, status, False)),
            attempts=row["attempts"],
            failures=row.get("failures", 0),
            reason=row.get("reason"),
            last_error=error
            if self._scope.controls(endpoint) or error in HARMLESS_ERRORS
            else None,
            created_at=row["createdAt"],
            due_at=row.get("dueAt") if status is Status.PENDING else None,
            expires_at=row.get("expiresAt"),
            finished_at=row.get("finishedAt"),
        )


def attempt_view(scope: Scope, row: Document, shown: bool) -> AttemptInfo:
    """`shown` says whether the caller may read what the endpoint answered."""
    return AttemptInfo(
        number=int(row["_id"].rpartition("-")[2]),
        started_at=row.get("startedAt"),
        duration_ms=row.get("durationMs"),
        worker=None if scope.restricted else row.get("worker"),
        outcome=row["outcome"],
        status_code=row.get("statusCode"),
        error=row.get("error") if shown else None,
        response=row.get("response") if shown else None,
        interrupted=row.get("interrupted", False),
    )


def _waiting(row: DeliveryRow, endpoint: Endpoint | None, now: datetime) -> Waiting:
    if endpoint and is_held(endpoint, now):
        return "held"
    if "waitingIn" in row:
        return "behind_key"
    if row["dueAt"] > now:
        return "retry" if row["attempts"] else "not_before"
    return "ready"
