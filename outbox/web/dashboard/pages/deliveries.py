"""The list of deliveries, and one delivery with all its attempts."""

from typing import Any

from starlette.responses import Response

from outbox.manage import Admin
from outbox.manage.views import DeliveryInfo, Page
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.web.dashboard.badges import DELIVERY_BADGES
from outbox.web.dashboard.histories import Histories
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.listing import listing

_ATTEMPTS = 50


def show(request: PageRequest) -> Response:
    def find(**filters: Any) -> Page[DeliveryInfo]:
        admin, endpoint = chosen_endpoint(request)
        return admin.deliveries.list(endpoint=endpoint, **filters)

    return listing(request, "deliveries", DELIVERY_BADGES, ["endpoint"], find)


def show_one(request: PageRequest) -> Response:
    delivery = request.admin.deliveries.get(request.path("id"))
    history = Histories(request).load(delivery, attempts=_ATTEMPTS, cursor=request.query("cursor"))
    return request.page("delivery", history=history)


def chosen_endpoint(request: PageRequest) -> tuple[Admin, str | None]:
    """The filter is NAME, or TENANT/NAME. Across tenants, a bare name is the default tenant's."""
    admin, text = request.admin, (request.query("endpoint") or "").strip()
    owner, _, name = text.rpartition("/")
    if request.spans_tenants and name:
        return admin.for_tenant(owner or DEFAULT_TENANT), name
    return admin if owner in ("", EVERY_TENANT) else admin.for_tenant(owner), name or None
