"""Finds the one event that a caller names."""

from outbox.errors import Conflict, InvalidInput
from outbox.manage.event_views import bookkeeping, summary
from outbox.manage.paging import from_ref
from outbox.manage.scope import Scope
from outbox.model.delivery import identity
from outbox.model.fields import read_key
from outbox.publishing.documents import Key
from outbox.store.collections import Document
from outbox.store.events.browse import EventFilter


def find_event(
    scope: Scope, event_id: Key | None, ref: str | None, *, whole: bool = False
) -> Document:
    events = scope.store.event_browser
    if ref is not None and event_id is None:
        name, document_id = ref, from_ref(ref)
    elif ref is None and (name := read_key("the eventId", event_id) or ""):
        rows = events.with_event_id(name, EventFilter(scope.tenant))
        if not rows:
            raise scope.missing("event", name)
        if len({summary(row, restricted=False).tenant for row in rows}) > 1:
            raise Conflict(f"several tenants have an event {name!r}: name the tenant")
        if not whole:
            return rows[0]
        document_id = rows[0]["_id"]
    else:
        raise InvalidInput("name the event by either its eventId or its ref")
    if row := events.get(scope.tenant, document_id, whole=whole):
        return row
    raise scope.missing("event", name)


def identity_of(row: Document) -> str | None:
    """What the ids of its deliveries start with. None until it is claimed."""
    origin = bookkeeping(row).get("origin")
    return identity(origin, row["_id"]) if isinstance(origin, str) else None
