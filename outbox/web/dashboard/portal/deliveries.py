"""A customer's deliveries: the list, and one with its attempts and its payload."""

from typing import Any
from urllib.parse import unquote

from starlette.responses import Response

from outbox.errors import NotFound
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.views import DeliveryInfo, Page
from outbox.model.names import Status
from outbox.web.dashboard import payloads
from outbox.web.dashboard.badges import DELIVERY_BADGES
from outbox.web.dashboard.histories import Histories
from outbox.web.dashboard.pages.listing import listing
from outbox.web.dashboard.portal.request import PortalRequest

_ATTEMPTS = 20
_TABS = {status: DELIVERY_BADGES[status] for status in (Status.FAILED, Status.PENDING, Status.DONE)}


def show(request: PortalRequest) -> Response:
    admin, text = request.admin, (request.query("event_id") or "").strip()
    # A customer's logs hold the webhook-id, which is the escaped eventId after the tenant's name.
    prefix = f"{admin.tenant}:"
    event_id = unquote(text.removeprefix(prefix)) if text.startswith(prefix) else text or None

    def find(**filters: Any) -> Page[DeliveryInfo]:
        try:
            endpoint = request.query("endpoint")
            return admin.deliveries.list(endpoint=endpoint, event_id=event_id, **filters)
        except NotFound:
            return Page((), None)

    endpoints = admin.endpoints.list(limit=MAX_LIMIT)
    filters = ["endpoint", "event_id"]
    return listing(request, "delivery_list", _TABS, filters, find, endpoints=endpoints)


def show_one(request: PortalRequest) -> Response:
    delivery = request.admin.deliveries.get(request.path("id"))
    event = request.admin.events.get(ref=delivery.event_ref, sent_to=delivery.endpoint)
    return request.page(
        "delivery",
        history=Histories(request).load(
            delivery, event, attempts=_ATTEMPTS, cursor=request.query("cursor")
        ),
        event=event,
        payload=payloads.show(payloads.text_of(event), raw=bool(request.query("raw"))),
    )
