"""The catalogue of event types, and those of them that an endpoint receives."""

from collections import defaultdict
from typing import NamedTuple

from starlette.responses import Response

from outbox.manage import Admin
from outbox.manage.paging import every_item
from outbox.manage.views import EventTypeInfo
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.model.topic import TopicTrie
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
    bindings, patterns = list(every_item(admin.bindings.list, endpoint=endpoint)), TopicTrie[str]()
    for one in bindings:
        patterns.add(one.key, one.key)
    in_use = {EVERY_TYPE, *(key for name in types for key in patterns.match(name))}
    return [
        Subscription(
            one.key,
            types.get(one.key, ""),
            is_retired=one.catalogued_only and one.key not in in_use,
            is_changeable=one.source == DEFAULT_EXCHANGE,
        )
        for one in bindings
    ]
