"""A tenant's history as a stream of JSON records, which holds one page in memory at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from outbox.manage.audit_log import AuditLog
from outbox.manage.bindings import Bindings
from outbox.manage.deliveries import Deliveries, attempt_view
from outbox.manage.endpoints import Endpoints
from outbox.manage.event_views import EventViews
from outbox.manage.events import Events
from outbox.manage.exchanges import Exchanges
from outbox.manage.paging import from_ref
from outbox.manage.scope import Scope
from outbox.manage.sources import Sources
from outbox.manage.views import Page, View

Record = dict[str, Any]
V = TypeVar("V", bound=View)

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
        yield from ((kind, view.as_json()) for page in _pages(listing) for view in page)
    views = EventViews(scope)
    for events in _pages(Events(scope).list):
        for row in scope.store.event_browser.whole([from_ref(event.ref) for event in events]):
            yield "event", views.detail(row).as_json()
    for deliveries in _pages(Deliveries(scope).list):
        yield from (("delivery", delivery.as_json()) for delivery in deliveries)
        counts = {delivery.id: delivery.attempts for delivery in deliveries}
        for attempt in scope.store.delivery_browser.attempts_of(counts):
            delivery_id = attempt["_id"].rpartition("-")[0]
            yield (
                "attempt",
                {"delivery": delivery_id} | attempt_view(scope, attempt, True).as_json(),
            )


def _pages(listing: Callable[..., Page[V]]) -> Iterator[Page[V]]:
    yield (page := listing(limit=_PAGE))
    while page.next_cursor:
        yield (page := listing(cursor=page.next_cursor, limit=_PAGE))
