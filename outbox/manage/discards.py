"""Deleting failed events that nobody will replay."""

from collections.abc import Callable
from datetime import datetime

from outbox.errors import Conflict
from outbox.manage.event_views import EventViews, status_of
from outbox.manage.paging import MAX_LIMIT, to_ref
from outbox.manage.scope import Scope
from outbox.manage.views import Discarded
from outbox.model.names import Status
from outbox.store.collections import Document
from outbox.store.events.browse import EventFilter

Progress = Callable[[Discarded], object]


def discard_one(scope: Scope, event: Document) -> None:
    if (status := status_of(event)) is not Status.FAILED:
        raise Conflict(f"the event is {status}: only a FAILED one can be discarded")
    if not scope.store.retention.discard([event], scope.now()):
        raise Conflict(
            "the event is being replayed, or blocks its ordering key: let it finish, or cancel "
            "its delivery, and then discard it"
        )


def discard_all(
    scope: Scope,
    wanted: EventFilter,
    endpoint_id: str | None,
    failed_before: datetime | None,
    progress: Progress | None,
) -> Discarded:
    store, total, after = scope.store, Discarded(), None
    while True:
        events, after = store.event_browser.page(wanted, after, MAX_LIMIT)
        if failed_before:
            failed = EventViews(scope).summaries(events)
            later = {
                one.ref for one in failed if (one.finished_at or failed_before) > failed_before
            }
            events = [event for event in events if to_ref(event["_id"]) not in later]
        elsewhere = 0
        if endpoint_id:
            failed_at = store.retention.failed_endpoints(events)
            elsewhere = sum(endpoint_id in ids and len(ids) > 1 for _, ids in failed_at)
            events = [event for event, ids in failed_at if ids == {endpoint_id}]
        discarded = store.retention.discard(events, scope.now())
        skipped = elsewhere + len(events) - discarded
        total = Discarded(total.discarded + discarded, total.skipped + skipped)
        if progress:
            progress(total)
        if after is None:
            return total
