"""Finding, replaying and cancelling deliveries: `admin.deliveries`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from functools import partial

from outbox.errors import Conflict
from outbox.manage import replays
from outbox.manage.endpoint_views import is_held
from outbox.manage.event_lookup import find_event
from outbox.manage.paging import (
    DEFAULT_LIMIT,
    Progress,
    add_up,
    read_period,
    read_status,
    to_ref,
)
from outbox.manage.scope import Scope, Section
from outbox.manage.token_rules import shown_error
from outbox.manage.views import AttemptInfo, DeliveryInfo, Page, Replayed, ReplayPreview, Waiting
from outbox.model.delivery import Reason
from outbox.model.endpoint import Endpoint
from outbox.model.fields import read_text
from outbox.model.names import EVERY_TENANT, Status
from outbox.model.numbers import whole_number
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.deliveries.browse import STATUSES, DeliveryFilter
from outbox.store.deliveries.listing_order import page_in_order
from outbox.store.deliveries.rows import DeliveryRow, key_of
from outbox.store.erasure import HARMLESS_ERRORS
from outbox.store.events.retention import identity_of
from outbox.store.monitoring.backlog import Count
from outbox.store.monitoring.series import LIVE_CAP
from outbox.store.paging import Position, RowPage

REPLAYABLE = (Status.FAILED, Status.DONE, Status.PENDING)


class Deliveries(Section):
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
        after = self._position(cursor, limit)
        wanted = self._filter(read_status(status, STATUSES), endpoint, since, until)
        if event_id is not None or event_ref is not None:
            if not (identity := identity_of(find_event(scope, event_id, event_ref))):
                return Page((), None)
            wanted = replace(wanted, event_identity=identity)
        found = page_in_order(partial(page_by_id, scope), wanted, after, limit)
        return self._page(self._views(found.rows), found.next)

    def attempts(
        self, delivery_id: str, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT
    ) -> Page[AttemptInfo]:
        """List a delivery's attempts, newest first."""
        scope = self._scope
        after = self._position(cursor, limit)
        endpoint = self._find(delivery_id)[1]
        found = scope.store.delivery_browser.attempts(delivery_id, after, limit)
        return self._page((attempt_view(scope, row, endpoint) for row in found.rows), found.next)

    def blocker(self, delivery_id: str) -> DeliveryInfo | None:
        """Return the earlier delivery of its ordering key that this one waits behind."""
        line = self._find(delivery_id)[0].get("waitingIn")
        head = self._store.delivery_browser.head_of(line) if line else None
        return self._views([head])[0] if head else None

    def waiting_behind(self, delivery_id: str) -> Count:
        """Count the later deliveries of its ordering key, if it is the one that they wait for."""
        self._find(delivery_id)
        found = self._store.stats.health.waiting_behind(delivery_id, LIVE_CAP)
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
        if obstacle := replays.obstacles(scope, [row], status, force)[0]:
            raise replays.refusal(obstacle)
        with self._audited("delivery.replayed", row, endpoint):
            if status not in REPLAYABLE or not replays.reopen(scope, [row], status, cancelled):
                raise Conflict(
                    f"the delivery is {self._state(delivery_id)}: only one that has finished, or "
                    "waits for a retry, can be replayed"
                )
        replays.settle_now(scope)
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
        progress: Progress[Replayed] = None,
    ) -> Replayed:
        """Replay every matching delivery. `progress` gets the totals after each batch.

        Deliveries that an operator cancelled stay cancelled, unless `include_cancelled` is set.
        """
        scope = self._scope
        scope.require("manage")
        wanted = self._filter(read_status(status, REPLAYABLE), endpoint, since, until)
        asked: dict[str, object] = {"since": wanted.since, "until": wanted.until}
        asked |= {"includeCancelled": True} if include_cancelled else {}
        named = None if endpoint is None else scope.endpoint(endpoint, or_shared=True)
        if named:
            scope.require_control(named, "replay to")
        subject = named.name if named else ""
        scope.record("deliveries.replayed", subject, status=wanted.status, **asked)
        steps = replays.replay_all(scope, wanted, force, include_cancelled)
        return add_up(Replayed(), steps, progress)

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
        found = self._store.delivery_browser.failed(
            wanted, whole_number("cap", cap, 1, replays.PREVIEW_CAP) + 1
        )
        rows = [*filter(wanted.failed_in_period, found[:cap])]
        obstacles = replays.obstacles(self._scope, rows, Status.FAILED, include_cancelled=False)
        return replays.preview_of(obstacles, is_exact=len(found) <= cap)

    def cancel(self, delivery_id: str) -> DeliveryInfo:
        """Fail a waiting delivery, or let a FAILED one stop blocking its ordering key."""
        scope = self._scope
        scope.require("manage")
        row, endpoint = self._find(delivery_id)
        scope.require_control(endpoint, "cancel a delivery to")
        with self._audited("delivery.cancelled", row, endpoint):
            cancel = scope.store.deliveries.cancel_unless_running
            if not cancel([delivery_id], scope.now(), in_portal=scope.rights.portal):
                raise Conflict(
                    f"the delivery is {self._state(delivery_id)}: one that is being sent or has "
                    "finished cannot be cancelled"
                )
        replays.settle_now(scope)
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
        return row, scope.store.endpoints.get(row["endpoint"])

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
        wanted = replace(
            scope.delivery_filter(status), endpoint_id=endpoint_id, since=start, until=end
        )
        if status is Status.FAILED:  # Its event may have come at any time before it failed.
            return replace(wanted, since=None, failed_since=start, failed_until=end)
        return wanted

    def _views(self, rows: Sequence[DeliveryRow]) -> Sequence[DeliveryInfo]:
        scope, now = self._scope, self._scope.now()
        endpoints = scope.store.endpoints.load({row["endpoint"] for row in rows}, with_target=False)
        if scope.restricted:  # A hidden endpoint may be newer than the listing's filter.
            hidden = {id_ for id_, endpoint in endpoints.items() if endpoint.is_hidden}
            rows = [row for row in rows if row["endpoint"] not in hidden]
        may_replay = scope.rights.may("manage")
        failed = [row for row in rows if may_replay and row["status"] == Status.FAILED]
        obstacles = replays.obstacles(scope, failed, Status.FAILED)
        replayable = {row["_id"] for row, found in zip(failed, obstacles, strict=True) if not found}

        def view(row: DeliveryRow) -> DeliveryInfo:
            status, endpoint = Status(row["status"]), endpoints.get(row["endpoint"])
            error = shown_error(scope, row.get("lastError"))
            return DeliveryInfo.of_row(
                row,
                id=row["_id"],
                event_ref=to_ref(row["event"]),
                ordering_key=key_of(row["line"]) if "line" in row else None,
                endpoint_id=row["endpoint"],
                endpoint=scope.name_of(endpoint) if endpoint else None,
                endpoint_tenant=endpoint.tenant if endpoint else None,
                status=status,
                waiting=_waiting(row, endpoint, now) if status is Status.PENDING else None,
                blocks_key=status is Status.FAILED and "headOf" in row and "settleAt" not in row,
                replayable=row["_id"] in replayable,
                failures=row.get("failures", 0),
                last_error=error if scope.controls(endpoint) or error in HARMLESS_ERRORS else None,
                due_at=row.get("dueAt") if status is Status.PENDING else None,
            )

        return list(map(view, rows))


def page_by_id(
    scope: Scope, wanted: DeliveryFilter, after: Position | None, limit: int
) -> RowPage[DeliveryRow]:
    store, spans_tenants = scope.store, scope.tenant == EVERY_TENANT
    is_open = wanted.status in (Status.PENDING, Status.CLAIMED)
    is_open |= wanted.status is Status.FAILED and spans_tenants
    if not is_open or wanted.endpoint_id or wanted.event_identity:
        return store.delivery_browser.page(wanted, after, limit)
    ids = None if spans_tenants else store.endpoints.ids(scope.tenant)
    return store.delivery_browser.page_of_open(wanted, ids, after, limit)


def attempt_view(scope: Scope, row: Document, endpoint: Endpoint | None) -> AttemptInfo:
    is_shown = scope.controls(endpoint)
    return AttemptInfo.of_row(
        row,
        number=int(row["_id"].rpartition("-")[2]),
        worker=None if scope.restricted else row.get("worker"),
        error=shown_error(scope, row.get("error")) if is_shown else None,
        response=row.get("response") if is_shown else None,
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
