"""A tenant's history as a stream of JSON records, which holds one page in memory at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from outbox.manage.audit_log import AuditLog
from outbox.manage.bindings import Bindings
from outbox.manage.deliveries import Deliveries, attempt_view
from outbox.manage.endpoints import Endpoints
from outbox.manage.event_views import detail_of, tenant_of
from outbox.manage.events import Events
from outbox.manage.exchanges import Exchanges
from outbox.manage.paging import NO_REF, every_item, every_page, from_ref
from outbox.manage.scope import Scope
from outbox.manage.sources import Sources
from outbox.manage.views import Page

Record = dict[str, Any]

_PAGE = 200


def export(scope: Scope) -> Iterator[Record]:
    """The last record has the counts, so a reader can tell that the stream was not cut short."""
    counts: Counter[str] = Counter()
    for kind, data in _history(scope):
        counts[kind] += 1
        yield {"type": kind, "data": data}
    yield {"type": "end", "data": dict(counts)}


def _history(scope: Scope) -> Iterator[tuple[str, Record]]:
    listings: dict[str, Callable[..., Page[Any]]] = {
        "endpoint": Endpoints(scope).list,
        "source": Sources(scope).list,
        "exchange": Exchanges(scope).list,
        "binding": Bindings(scope).list,
        "audit": AuditLog(scope).list,
    }
    for kind, listing in listings.items():
        yield from ((kind, view.as_json()) for view in every_item(listing))
    for events in every_page(Events(scope).list, limit=_PAGE):
        yield from (("event", event.as_json()) for event in events if event.ref == NO_REF)
        ids = [from_ref(event.ref) for event in events if event.ref != NO_REF]
        for row in scope.store.event_browser.whole(ids):
            if tenant_of(row) == scope.tenant:  # On shards, two tenants may have used one `_id`.
                yield "event", detail_of(scope, row).as_json()
    for deliveries in every_page(Deliveries(scope).list, limit=_PAGE):
        yield from (("delivery", delivery.as_json()) for delivery in deliveries)
        counts = {delivery.id: delivery.attempts for delivery in deliveries}
        for attempt in scope.store.delivery_browser.attempts_of(counts):
            delivery_id = attempt["_id"].rpartition("-")[0]
            view = attempt_view(scope, attempt, None)
            yield "attempt", {"delivery": delivery_id} | view.as_json()
