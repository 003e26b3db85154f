"""The catalogue of event types, and those of them that an endpoint receives."""

import json
from typing import NamedTuple

from starlette.responses import Response

from outbox.manage import Admin
from outbox.manage.paging import every_item
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.routing import topic_matches
from outbox.web.dashboard import payloads
from outbox.web.dashboard.portal.request import PortalRequest

EVERY_TYPE = "#"


class EventType(NamedTuple):
    name: str
    description: str
    example: payloads.RenderedBody | None

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


class Subscription(NamedTuple):
    key: str  # An event type or a pattern.
    description: str
    is_retired: bool  # The catalogue no longer has a type for it, so it passes nothing.
    is_changeable: bool


def show(request: PortalRequest) -> Response:
    return request.page("event_types", event_types=catalogue(request.admin))


def catalogue(admin: Admin) -> list[EventType]:
    return [
        EventType(one.routing_key, one.description, _render(one.example))
        for one in every_item(admin.event_types.list)
    ]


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


def _render(example: object) -> payloads.RenderedBody | None:
    return None if example is None else payloads.show(json.dumps(example, ensure_ascii=False))
