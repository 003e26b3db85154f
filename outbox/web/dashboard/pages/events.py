"""The list of events."""

from functools import partial
from typing import Any

from starlette.responses import Response

from outbox.web.dashboard.badges import EVENT_BADGES
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.listing import listing

_KEYS = ("event_id", "routing_key", "ordering_key")


def show(visit: PageRequest) -> Response:
    keys: dict[str, Any] = {name: visit.query(name) for name in _KEYS}
    return listing(visit, "events", EVENT_BADGES, _KEYS, partial(visit.admin.events.list, **keys))
