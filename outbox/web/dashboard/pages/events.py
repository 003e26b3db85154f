"""The list of events, and one event with its deliveries and its payload."""

from typing import Any

from starlette.responses import Response

from outbox.manage.views import EventInfo, Page
from outbox.model.customers import is_customer
from outbox.model.names import EVERY_TENANT, Status
from outbox.web.dashboard import payloads
from outbox.web.dashboard.badges import EVENT_BADGES
from outbox.web.dashboard.explain import explain_event
from outbox.web.dashboard.histories import Histories, find_endpoint
from outbox.web.dashboard.notes import tally
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.paging import NOTHING

DELIVERIES_SHOWN = 20
ATTEMPTS_SHOWN = 5

_KEYS = ("event_id", "routing_key", "ordering_key")
_TROUBLE_FIRST = (Status.FAILED, Status.PENDING, Status.CLAIMED, Status.DONE)


def show(request: PageRequest) -> Response:
    found = NOTHING
    with request.noting():
        found = _find(request)
    filters = request.filters("status", *_KEYS, "notices", "since", "until")
    return request.page("events", found=found, statuses=EVENT_BADGES, filters=filters)


def _find(request: PageRequest) -> Page[EventInfo]:
    events, query = request.admin.events, request.list_query()
    keys: dict[str, Any] = {name: request.query(name) for name in _KEYS}
    trimmed: dict[str, Any] = {name: request.trimmed(name) for name in _KEYS}
    notices = bool(request.query("notices") or any(trimmed.values()))
    found = events.list(notices=notices, **keys, **query)
    # A key may really end in a space, but more often the space came along with a paste.
    if not found.items and keys != trimmed:
        keys = trimmed
        found = events.list(notices=notices, **keys, **query)
    if (query["status"] or "").upper() != Status.FAILED or query["cursor"]:
        return found
    return Page((*events.partly_failed(**keys, **request.period()), *found), found.next_cursor)


def show_one(request: PageRequest) -> Response:
    admin, histories = request.admin, Histories(request)
    event = admin.events.get(ref=request.path("ref"))
    status, cursor = request.query("status"), request.query("cursor")
    found = admin.deliveries.list(
        event_ref=event.ref, status=status, cursor=cursor, limit=DELIVERIES_SHOWN
    )
    deliveries = sorted(
        found, key=lambda one: (_TROUBLE_FIRST.index(one.status), one.endpoint or "")
    )
    is_partial = bool(status or cursor or found.next_cursor)
    has_deliveries = bool(deliveries) or is_partial
    stall = histories.standstill if event.status in (Status.PENDING, Status.CLAIMED) else None
    filtered_by = {
        name: find_endpoint(request, event.tenant, name)
        or find_endpoint(request, EVERY_TENANT, name)
        for name in event.filtered_by[:DELIVERIES_SHOWN]
    }
    return request.page(
        "event",
        event=event,
        explanation=explain_event(event, has_deliveries=has_deliveries, stall=stall),
        found=found,
        is_partial=is_partial,
        filtered_by=filtered_by,
        is_from_customer=is_customer(event.tenant, event.by_tenant),
        histories=[histories.load(one, event, attempts=ATTEMPTS_SHOWN) for one in deliveries],
    )


def erase(request: PageRequest) -> Response:
    request.admin.events.erase_payload(ref=request.path("ref"))
    return request.done("The payload is erased.", request.links.to("events", request.path("ref")))


def discard(request: PageRequest) -> Response:
    request.admin.events.discard(ref=request.path("ref"))
    return request.done(tally("discarded", 1), request.links.to("events", status=Status.FAILED))


def download(request: PageRequest) -> Response:
    """The download never has the producer's content type, which could make a browser run it."""
    event = request.admin.events.get(ref=request.path("ref"), sent_to=request.query("sent_to"))
    headers = {"Content-Disposition": f'attachment; filename="{payloads.file_name(event)}"'}
    return Response(payloads.body_of(event), headers=headers, media_type="application/octet-stream")
