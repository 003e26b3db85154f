"""A customer's list of deliveries."""

from contextlib import suppress
from urllib.parse import unquote

from starlette.responses import Response

from outbox.errors import NotFound
from outbox.manage.paging import MAX_LIMIT
from outbox.model.names import Status
from outbox.web.dashboard.badges import DELIVERY_BADGES
from outbox.web.dashboard.paging import NOTHING
from outbox.web.dashboard.portal.request import PortalRequest

_TABS = {status: DELIVERY_BADGES[status] for status in (Status.FAILED, Status.PENDING, Status.DONE)}


def show(request: PortalRequest) -> Response:
    admin, text = request.admin, request.trimmed("event_id") or ""
    # A customer's logs hold the webhook-id, which is the escaped eventId after the tenant's name.
    prefix = f"{admin.tenant}:"
    event_id = unquote(text.removeprefix(prefix)) if text.startswith(prefix) else text or None
    found, endpoint = NOTHING, request.query("endpoint")
    with request.noting(), suppress(NotFound):
        found = admin.deliveries.list(endpoint=endpoint, event_id=event_id, **request.list_query())
    return request.page(
        "delivery_list",
        found=found,
        statuses=_TABS,
        filters=request.filters("status", "endpoint", "event_id", "since", "until"),
        endpoints=admin.endpoints.list(limit=MAX_LIMIT),
    )
