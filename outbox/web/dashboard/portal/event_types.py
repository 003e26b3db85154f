"""The catalogue of event types, as a page and as the choices of a form."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from starlette.responses import Response

from outbox.manage.paging import MAX_LIMIT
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


def show(request: PortalRequest) -> Response:
    return request.page("event_types", event_types=catalogue(request))


def catalogue(request: PortalRequest) -> Sequence[EventType]:
    return [
        EventType(one.routing_key, one.description, _render(one.example))
        for one in request.admin.event_types.list(limit=MAX_LIMIT)
    ]


def _render(example: object) -> payloads.RenderedBody | None:
    return None if example is None else payloads.show(json.dumps(example, ensure_ascii=False))
