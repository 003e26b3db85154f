"""One event: what became of it at each endpoint, and its payload."""

from starlette.responses import Response

from outbox.model.names import Status
from outbox.web.dashboard import payloads
from outbox.web.dashboard.explain import explain_event
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.stories import Stories

DELIVERIES_SHOWN = 20
ATTEMPTS_SHOWN = 5

_TROUBLE_FIRST = (Status.FAILED, Status.PENDING, Status.CLAIMED, Status.DONE)


def show(visit: PageRequest) -> Response:
    admin, stories = visit.admin, Stories(visit)
    event = admin.events.get(ref=visit.path("ref"))
    status, cursor = visit.query("status"), visit.query("cursor")
    found = admin.deliveries.list(
        event_ref=event.ref, status=status, cursor=cursor, limit=DELIVERIES_SHOWN
    )
    deliveries = sorted(
        found, key=lambda one: (_TROUBLE_FIRST.index(one.status), one.endpoint or "")
    )
    is_partial = bool(status or cursor or found.next_cursor)
    has_deliveries = bool(deliveries) or is_partial
    body = payloads.body_of(event) if event.payload is None else event.payload
    return visit.page(
        "event",
        event=event,
        explanation=explain_event(event, has_deliveries=has_deliveries, cluster=stories.cluster),
        found=found,
        is_partial=is_partial,
        stories=[stories.tell(one, attempts=ATTEMPTS_SHOWN) for one in deliveries],
        payload=payloads.show(body, raw=bool(visit.query("raw"))),
    )


def download(visit: PageRequest) -> Response:
    """Never under the producer's content type, which could make a browser run it."""
    body = payloads.body_of(visit.admin.events.get(ref=visit.path("ref")))
    headers = {"Content-Disposition": 'attachment; filename="payload"'}
    return Response(body, headers=headers, media_type="application/octet-stream")
