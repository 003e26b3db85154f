"""Erasing an event's payload, and erasing a tenant. After a crash, each is simply run again."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from outbox.delivery import pull
from outbox.errors import Conflict
from outbox.manage import lifecycle, replays
from outbox.manage.paging import Progress
from outbox.manage.scope import Scope
from outbox.manage.views import Erased
from outbox.store.deliveries.rows import DeliveryRow

_POLL_SECONDS = 0.1


def erase_payloads(scope: Scope, event_ids: Sequence[Any]) -> bool:
    """Returns False if a delivery is still under way, whose response is yet to be erased."""
    erasure = scope.store.erasure
    erasure.erase_payloads(event_ids, scope.now())
    identities = erasure.identities(event_ids)

    def nothing_is_being_sent() -> bool:
        _take_back_pulled(scope, erasure.being_sent(identities))
        scope.store.deliveries.cancel_unless_running(
            erasure.open_deliveries(identities), scope.now()
        )
        return not erasure.being_sent(identities)

    # The response to a request under way has yet to be stored, and must be erased as well.
    is_quiet = _wait_for_requests(scope, nothing_is_being_sent)
    erasure.erase_responses(event_ids, identities)
    replays.settle_now(scope)
    return is_quiet


def erase_tenant(scope: Scope, progress: Progress[Erased]) -> Erased:
    store, tenant, removed = scope.store, scope.tenant, Counter[str]()

    def count(kind: str, number: int) -> None:
        removed[kind] += number
        if progress:
            progress(Erased(**removed))

    def nothing_is_left() -> bool:
        """Each step can be fed by work that an earlier one finds, so one pass must find nothing."""
        before = removed.total()
        # An older entry that is unconfirmed is that of a process which has died.
        patience = timedelta(seconds=3 * scope.settings.mongo_timeout)
        is_changing = store.audit_log.has_unconfirmed(tenant, scope.now() - patience)
        store.erasure.remove_tokens(tenant)
        store.sources.delete_all(tenant)
        for endpoint_id in store.endpoints.ids(tenant):
            if (endpoint := store.endpoints.get(endpoint_id)) and endpoint.tenant == tenant:
                lifecycle.remove(scope, endpoint)
                count("endpoints", 1)
        had_events = store.erasure.remove_events(tenant, scope.now(), partial(count, "events"))
        store.erasure.remove_deliveries(tenant, partial(count, "deliveries"))
        _take_back_pulled(scope, store.erasure.running_of(tenant))
        is_busy = is_changing or had_events or store.erasure.has_deliveries(tenant)
        return removed.total() == before and not is_busy

    scope.record_during_erasure("tenant.erasure_begun")
    store.tenants.begin_erasure(tenant, scope.now())
    nothing_is_left()
    if not _wait_for_requests(scope, nothing_is_left):
        raise still_sending("the tenant is partly erased")
    store.erasure.remove_the_rest(tenant)
    store.routes.forget(tenant)
    total = Erased(**removed)
    scope.record_during_erasure("tenant.erased", **vars(total))
    store.tenants.end_erasure(tenant, scope.now())
    return total


def _take_back_pulled(scope: Scope, running: Sequence[DeliveryRow]) -> None:
    """A pull consumer may hold a message for hours, so it loses the right to answer."""
    held = [row for row in running if row.get("worker") == pull.WORKER]
    endpoints = scope.store.endpoints.load({row["endpoint"] for row in held})
    held = [row for row in held if row["endpoint"] in endpoints]
    pull.time_out(scope.store, scope.settings, held, endpoints)


def _wait_for_requests(scope: Scope, is_done: Callable[[], bool]) -> bool:
    """Try `is_done` for as long as a webhook request and the record of it can take."""
    if is_done():
        return True
    settings = scope.settings
    deadline = time.monotonic() + settings.request_timeout + settings.mongo_timeout
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def still_sending(so_far: str) -> Conflict:
    return Conflict(
        f"{so_far}, but a delivery is still under way or events keep coming: "
        "repeat the erasure once that has ended"
    )
