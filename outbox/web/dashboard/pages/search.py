"""The search box: whatever id or key someone has in hand leads to its page."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from starlette.responses import Response

from outbox.errors import Conflict, Forbidden, InvalidInput, NotFound
from outbox.manage import Admin
from outbox.manage.views import EventInfo
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.endpoints import with_name

_ROWS = 10
_DELIVERY_ID = re.compile(r"[0-9a-f]{40}-[0-9a-f]{24}")
_TASK_ID = re.compile(r"(.+):[0-9a-f]{16}-[0-9a-f]{24}:[0-9a-f]{24}")


def find(request: PageRequest) -> Response:
    admin, links = request.admin, request.links
    if not (text := request.trimmed("q")):
        return request.redirect(links.to("events"))
    if _DELIVERY_ID.fullmatch(text):
        with suppress(NotFound):
            return request.redirect(links.to("deliveries", admin.deliveries.get(text).id))
    with suppress(Conflict, Forbidden, InvalidInput, NotFound):
        return request.redirect(links.to("tasks", admin.tasks.get(text).id))
    by_id = _by_id(admin, text)
    if len(by_id) == 1:
        return request.redirect(links.to("events", by_id[0].ref))
    found = {
        "event_id": by_id,
        "ordering_key": _events(admin, ordering_key=text),
        "routing_key": _events(admin, routing_key=text),
    }
    groups = {field: events for field, events in found.items() if events}
    endpoints = with_name(admin, text)[:_ROWS]
    if len(groups) == 1 and not endpoints and not by_id:
        return request.redirect(links.to("events", **dict.fromkeys(groups, text)))
    if len(endpoints) == 1 and not groups:
        return request.redirect(links.to("endpoints", endpoints[0].tenant, endpoints[0].name))
    return request.page("search", text=text, groups=groups, endpoints=endpoints)


def _by_id(admin: Admin, text: str) -> Sequence[EventInfo]:
    """Find events by eventId, else by a webhook-id, a task's id or the document's `_id`."""
    if found := _events(admin, event_id=text):
        return found
    if match := _TASK_ID.fullmatch(text):
        return _events(admin, event_id=match[1])
    tenant, _, escaped = text.rpartition(":")
    tenant = tenant or DEFAULT_TENANT
    with suppress(InvalidInput, NotFound):
        if escaped and unquote(escaped) != text and admin.tenant in (tenant, EVERY_TENANT):
            return _events(admin.for_tenant(tenant), event_id=unquote(escaped))
        return [admin.events.get(ref=text)]
    return ()


def _events(admin: Admin, **key: Any) -> Sequence[EventInfo]:
    with suppress(InvalidInput):  # No event can have such a key.
        return admin.events.list(limit=_ROWS, **key).items
    return ()
