"""The list of events, and one event with its deliveries and its payload."""

from functools import partial
from typing import Any

from starlette.responses import Response

from outbox.model.names import Status
from outbox.web.dashboard import payloads
from outbox.web.dashboard.badges import EVENT_BADGES
from outbox.web.dashboard.explain import explain_event
from outbox.web.dashboard.histories import Histories
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.listing import listing

DELIVERIES_SHOWN = 20
ATTEMPTS_SHOWN = 5

_KEYS = ("event_id", "routing_key", "ordering_key")
_TROUBLE_FIRST = (Status.FAILED, Status.PENDING, Status.CLAIMED, Status.DONE)


def show(request: PageRequest) -> Response:
    keys: dict[str, Any] = {name: request.query(name) for name in _KEYS}
    return listing(
        request, "events", EVENT_BADGES, _KEYS, partial(request.admin.events.list, **keys)
    )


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
    body = payloads.body_of(event) if event.payload is None else event.payload
    return request.page(
        "event",
        event=event,
        explanation=explain_event(event, has_deliveries=has_deliveries, cluster=histories.cluster),
        found=found,
        is_partial=is_partial,
        histories=[histories.load(one, attempts=ATTEMPTS_SHOWN) for one in deliveries],
        payload=payloads.show(body, raw=bool(request.query("raw"))),
    )


def download(request: PageRequest) -> Response:
    """The download never has the producer's content type, which could make a browser run it."""
    body = payloads.body_of(request.admin.events.get(ref=request.path("ref")))
    headers = {"Content-Disposition": 'attachment; filename="payload"'}
    return Response(body, headers=headers, media_type="application/octet-stream")
