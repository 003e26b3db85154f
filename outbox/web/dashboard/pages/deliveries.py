"""The list of deliveries, and one delivery with all its attempts."""

from typing import Any

from starlette.responses import Response

from outbox.errors import InvalidInput, NotFound
from outbox.manage import Admin
from outbox.manage.views import DeliveryInfo, Page
from outbox.model.names import EVERY_TENANT
from outbox.ops.wording import first_few
from outbox.web.dashboard.badges import DELIVERY_BADGES
from outbox.web.dashboard.histories import Histories
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.endpoints import with_name
from outbox.web.dashboard.pages.listing import listing

_ATTEMPTS = 50


def show(request: PageRequest) -> Response:
    def find(**filters: Any) -> Page[DeliveryInfo]:
        admin, endpoint = chosen_endpoint(request)
        return admin.deliveries.list(endpoint=endpoint, **filters)

    return listing(request, "deliveries", DELIVERY_BADGES, ["endpoint"], find)


def show_one(request: PageRequest) -> Response:
    delivery = request.admin.deliveries.get(request.path("id"))
    event, cursor = request.admin.events.get(ref=delivery.event_ref), request.query("cursor")
    history = Histories(request).load(delivery, event, attempts=_ATTEMPTS, cursor=cursor)
    return request.page("delivery", history=history)


def chosen_endpoint(request: PageRequest) -> tuple[Admin, str | None]:
    """Read the filter, which is NAME or TENANT/NAME. Across tenants, a NAME must be unique."""
    admin, text = request.admin, request.trimmed("endpoint") or ""
    owner, _, name = text.rpartition("/")
    if request.spans_tenants and name:
        return admin.for_tenant(owner or _only_owner(admin, name)), name
    return admin if owner in ("", EVERY_TENANT) else admin.for_tenant(owner), name or None


def _only_owner(admin: Admin, name: str) -> str:
    if not (found := with_name(admin, name)):
        raise NotFound(f"no tenant has an endpoint {name!r}")
    if len(found) > 1:
        choices = first_few(f"{endpoint.tenant}/{name}" for endpoint in found)
        raise InvalidInput(f"several tenants have an endpoint {name!r}: give one of {choices}")
    return found[0].tenant
