"""The list of events."""

from starlette.responses import Response

from outbox.errors import InvalidInput
from outbox.manage.views import EventInfo, Page
from outbox.web.dashboard.standing import EVENT_BADGES
from outbox.web.dashboard.visit import Visit

_FILTERS = ("status", "event_id", "routing_key", "ordering_key", "since", "until")


def show(visit: Visit) -> Response:
    found: Page[EventInfo] = Page((), None)
    problem = None
    try:
        found = visit.admin.events.list(
            status=visit.query("status"),
            event_id=visit.query("event_id"),
            routing_key=visit.query("routing_key"),
            ordering_key=visit.query("ordering_key"),
            cursor=visit.query("cursor"),
            **visit.period(),
        )
    except InvalidInput as error:
        problem = str(error)
    return visit.page(
        "events",
        http_status=400 if problem else 200,
        found=found,
        problem=problem,
        filters={name: visit.query(name) or "" for name in _FILTERS},
        statuses=EVENT_BADGES,
    )
