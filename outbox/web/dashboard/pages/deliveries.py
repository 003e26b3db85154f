"""The list of deliveries, and one delivery with all its attempts."""

from typing import Any

from starlette.responses import Response

from outbox.manage import Admin
from outbox.manage.views import DeliveryInfo, Page
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.web.dashboard.badges import DELIVERY_BADGES
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.listing import listing
from outbox.web.dashboard.stories import Stories

_ATTEMPTS = 50


def show(visit: PageRequest) -> Response:
    def find(**filters: Any) -> Page[DeliveryInfo]:
        admin, endpoint = chosen_endpoint(visit)
        return admin.deliveries.list(endpoint=endpoint, **filters)

    return listing(visit, "deliveries", DELIVERY_BADGES, ["endpoint"], find)


def show_one(visit: PageRequest) -> Response:
    delivery = visit.admin.deliveries.get(visit.path("id"))
    story = Stories(visit).tell(delivery, attempts=_ATTEMPTS, cursor=visit.query("cursor"))
    return visit.page("delivery", story=story)


def chosen_endpoint(visit: PageRequest) -> tuple[Admin, str | None]:
    """The filter is NAME, or TENANT/NAME. Across tenants, a bare name is the default tenant's."""
    admin, text = visit.admin, (visit.query("endpoint") or "").strip()
    owner, _, name = text.rpartition("/")
    if visit.spans_tenants and name:
        return admin.for_tenant(owner or DEFAULT_TENANT), name
    return admin if owner in ("", EVERY_TENANT) else admin.for_tenant(owner), name or None
