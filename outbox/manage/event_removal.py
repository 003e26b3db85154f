"""Erasing an event's payload, and discarding failed events. It is a part of `admin.events`."""

from datetime import datetime
from functools import partial

from outbox.errors import Conflict
from outbox.manage import erasure
from outbox.manage.event_lookup import event_filter, find_event, task_events
from outbox.manage.event_views import (
    audit_subject,
    audited,
    exchange_of,
    status_of,
    tenant_of,
    time_in,
)
from outbox.manage.paging import MAX_LIMIT, Progress, add_up, batches
from outbox.manage.scope import Section
from outbox.manage.views import Discarded
from outbox.model.fields import read_key, read_time
from outbox.model.names import Status
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.events.browse import ERASED_AT, EventFilter


class EventRemoval(Section):
    def erase_payload(self, event_id: Key | None = None, *, ref: str | None = None) -> None:
        """Remove the payload, the headers and the responses. The id still dedupes.

        With an enqueued task's id, this erases each of its steps.
        """
        scope = self._scope
        scope.require_administrator("erase a payload")
        rows, task_id = self._to_erase(event_id, ref)
        owner, subject = audit_subject(scope, rows[0])
        is_complete = True
        with owner.audited("event.payload_erased", task_id or subject):
            while rows and is_complete:
                is_complete = erasure.erase_payloads(scope, [one["_id"] for one in rows])
                # A step that was running may have stored the next one.
                steps = task_events(owner, task_id) if task_id else ()
                rows = [one for one in steps if ERASED_AT not in one]
        if not is_complete:
            raise erasure.still_sending("the payload is erased")

    def _to_erase(self, event_id: Key | None, ref: str | None) -> tuple[list[Document], str | None]:
        """Return the events that hold the content, and the id of the task if they are its steps."""
        scope, name = self._scope, read_key("the eventId", event_id)
        steps = task_events(scope, name) if name and ref is None else []
        if steps:  # A chain has no event under its own id.
            same = scope.store.event_browser.with_event_id(str(name), EventFilter(scope.tenant))
            if any(exchange_of(one) != TASKS_EXCHANGE for one in same):
                raise Conflict(f"{name!r} names both a task and an event: erase each by its ref")
            return steps, name
        owner, subject = audit_subject(scope, row := find_event(scope, event_id, ref))
        # An event's duplicates hold the same content. One that is named by its ref goes alone.
        rows = scope.store.event_browser.with_event_id(subject, EventFilter(owner.tenant))
        rows = [one for one in rows if tenant_of(one) == owner.tenant]
        if not rows or (ref and rows[0]["_id"] != row["_id"]):
            rows = [row]
        if exchange_of(row) != TASKS_EXCHANGE:
            return rows, None
        return rows + task_events(owner, subject), subject

    def discard(self, event_id: Key | None = None, *, ref: str | None = None) -> None:
        """Delete a FAILED event with its deliveries. Its eventId can then be published again."""
        scope = self._scope
        scope.require_administrator("discard an event")
        row = find_event(scope, event_id, ref)
        with audited(scope, "event.discarded", row):
            if (status := status_of(row)) is not Status.FAILED:
                raise Conflict(f"the event is {status}: only a FAILED one can be discarded")
            if not scope.store.retention.discard([row], scope.now()):
                raise Conflict(
                    "the event is being replayed, or blocks its ordering key: let it finish, or "
                    "cancel its delivery, and then discard it"
                )

    def discard_failed(
        self,
        *,
        routing_key: str | None = None,
        endpoint: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        failed_before: datetime | None = None,
        progress: Progress[Discarded] = None,
    ) -> Discarded:
        """Delete all FAILED events that match. `endpoint` takes those that failed only there."""
        scope, end = self._scope, read_time("failed_before", failed_before)
        scope.require_administrator("discard events")
        wanted = event_filter(scope, Status.FAILED, routing_key, since, until)
        endpoint_id = None if endpoint is None else scope.endpoint(endpoint, or_shared=True).id

        def discard(rows: list[Document]) -> Discarded:
            if end:
                rows = [row for row in rows if (time_in(row, "finishedAt") or end) <= end]
            matching = len(rows)
            if endpoint_id:
                failed_at = scope.store.retention.failed_endpoints(rows)
                matching = sum(endpoint_id in ids for _, ids in failed_at)
                rows = [row for row, ids in failed_at if ids == {endpoint_id}]
            discarded = scope.store.retention.discard(rows, scope.now())
            return Discarded(discarded, matching - discarded)

        found = batches(partial(scope.store.event_browser.page, wanted, limit=MAX_LIMIT))
        asked = {"endpoint": endpoint, "since": wanted.since, "until": wanted.until}
        with scope.audited("events.discarded", routing_key or "", **asked) as details:
            total = add_up(Discarded(), map(discard, found), progress)
            details["discarded"] = total.discarded
        return total
