"""The list of deliveries, and one delivery with all its attempts."""

from starlette.responses import Response

from outbox.errors import InvalidInput, NotFound
from outbox.manage import Admin
from outbox.model.names import EVERY_TENANT
from outbox.ops.wording import first_few
from outbox.web.dashboard.badges import DELIVERY_BADGES
from outbox.web.dashboard.histories import Histories
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.endpoints import with_name
from outbox.web.dashboard.paging import NOTHING

_ATTEMPTS = 50


def show(request: PageRequest) -> Response:
    found = NOTHING
    with request.noting():
        admin, endpoint = chosen_endpoint(request)
        found = admin.deliveries.list(endpoint=endpoint, **request.list_query())
    filters = request.filters("status", "endpoint", "since", "until")
    return request.page("deliveries", found=found, statuses=DELIVERY_BADGES, filters=filters)


def show_one(request: PageRequest) -> Response:
    """A customer sees the payload as it was sent to their endpoint."""
    admin, cursor = request.admin, request.query("cursor")
    delivery = admin.deliveries.get(request.path("id"))
    sent_to = delivery.endpoint if request.is_portal else None
    event = admin.events.get(ref=delivery.event_ref, sent_to=sent_to)
    history = Histories(request).load(delivery, event, attempts=_ATTEMPTS, cursor=cursor)
    return request.page("delivery", history=history, event=event)


def chosen_endpoint(request: PageRequest) -> tuple[Admin, str | None]:
    """Read the filter, which is NAME or TENANT/NAME. Across tenants, a NAME must be unique."""
    admin, text = request.admin, request.trimmed("endpoint") or ""
    owner, _, name = text.rpartition("/")
    if request.spans_tenants and name:
        return admin.for_tenant(owner or _only_owner(admin, name)), name
    if owner == EVERY_TENANT and any(one.tenant != owner for one in with_name(admin, name)):
        raise InvalidInput(f"this tenant has its own endpoint {name!r} too: choose All tenants")
    return admin if owner in ("", EVERY_TENANT) else admin.for_tenant(owner), name or None


def _only_owner(admin: Admin, name: str) -> str:
    if not (found := with_name(admin, name)):
        raise NotFound(f"no tenant has an endpoint {name!r}")
    if len(found) > 1:
        choices = first_few(f"{endpoint.tenant}/{name}" for endpoint in found)
        raise InvalidInput(f"several tenants have an endpoint {name!r}: give one of {choices}")
    return found[0].tenant
