"""The catalogue of event types, and those of them that an endpoint receives."""

from collections import defaultdict
from typing import NamedTuple

from starlette.responses import Response

from outbox.manage import Admin
from outbox.manage.paging import every_item
from outbox.manage.views import EventTypeInfo
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.routing import topic_matches
from outbox.web.dashboard.portal.request import PortalRequest

EVERY_TYPE = "#"


class Subscription(NamedTuple):
    key: str  # An event type or a pattern.
    description: str
    is_retired: bool  # The catalogue no longer has a type for it, so it passes nothing.
    is_changeable: bool


def show(request: PortalRequest) -> Response:
    return request.page("event_types", catalogue=catalogue(request.admin))


def catalogue(admin: Admin) -> dict[str, list[EventTypeInfo]]:
    """Group the event types by their first word."""
    groups = defaultdict(list)
    for one in every_item(admin.event_types.list):
        groups[one.routing_key.partition(".")[0]].append(one)
    return groups


def subscriptions(admin: Admin, endpoint: str) -> list[Subscription]:
    types = {one.routing_key: one.description for one in every_item(admin.event_types.list)}

    def is_in_catalogue(key: str) -> bool:
        return key == EVERY_TYPE or key in types or any(topic_matches(key, one) for one in types)

    return [
        Subscription(
            one.key,
            types.get(one.key, ""),
            is_retired=one.catalogued_only and not is_in_catalogue(one.key),
            is_changeable=one.source == DEFAULT_EXCHANGE,
        )
        for one in every_item(admin.bindings.list, endpoint=endpoint)
    ]
