"""The form with which a customer adds or changes an endpoint, and ticks its event types."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from starlette.responses import Response

from outbox.endpoints.kinds import spec_of
from outbox.endpoints.urls import parse_webhook_url
from outbox.errors import InvalidInput
from outbox.manage.lifecycle import NameTaken
from outbox.manage.paging import every_item
from outbox.manage.views import EndpointInfo
from outbox.web.dashboard.endpoint_form import EndpointForm, chosen_kind
from outbox.web.dashboard.pages import secret
from outbox.web.dashboard.pages.endpoints import back_to_endpoint
from outbox.web.dashboard.portal.event_types import EVERY_TYPE, catalogue, subscriptions
from outbox.web.dashboard.portal.request import PortalRequest

_OFFERED = ("url", "headers", "description", "batch")
_LONGEST_HOST = 100


class _CustomersForm(EndpointForm):
    def __init__(self, request: PortalRequest, name: str | None = None) -> None:
        endpoint = request.admin.endpoints.get(name) if name else None
        spec = spec_of(endpoint.kind if endpoint else chosen_kind(request))
        options = (one for one in (*spec.fields, *spec.options) if one.name in _OFFERED)
        super().__init__(request, request.admin, options, endpoint)
        if endpoint:
            self.locked = request.locked_fields(endpoint)

    def split_keys(self, text: str, bound: Sequence[str]) -> list[str]:
        if not text:
            raise InvalidInput("tick at least one event type")
        keys = text.split("\n")
        if EVERY_TYPE not in keys:
            return keys
        # "All" covers only the catalogue, and the staff's bindings may pass more.
        stored = (
            every_item(self.admin.bindings.list, endpoint=self.endpoint.name)
            if self.endpoint
            else ()
        )
        of_staff = {one.key for one in stored if not one.catalogued_only}
        return [key for key in keys if key == EVERY_TYPE or key in of_staff]

    def show(self) -> Response:
        groups = catalogue(self.admin)
        offered = {EVERY_TYPE, *(one.routing_key for group in groups.values() for one in group)}
        bound = subscriptions(self.admin, self.endpoint.name) if self.endpoint else []
        return self.page(
            catalogue=groups,
            ticked=self.texts.get("keys", "").split("\n"),
            # Saving the form must not drop a pattern that was bound through the API.
            others=[one for one in bound if one.key not in offered and one.is_changeable],
        )


def add(request: PortalRequest) -> Response:
    form = _CustomersForm(request)
    if not request.is_post:
        return form.show()
    name = form.read_name() if form.texts.get("name", "").strip() else None
    values = form.read(form.options) | {"keys": form.read_keys("keys")}
    if not form.errors:
        with form.field(""):
            return secret.redirect(request, _add(request, name, values), secret.ADDED)
    return form.show()


def edit(request: PortalRequest) -> Response:
    form = _CustomersForm(request, request.name)
    if request.is_post and form.save():
        return back_to_endpoint(request, form.note)
    return form.show()


def _add(request: PortalRequest, name: str | None, values: dict[str, Any]) -> EndpointInfo:
    """Without a name, take the URL's host, and number it until an attempt finds it free."""
    add = partial(request.admin.endpoints.add_kind, chosen_kind(request), **values)
    if name:
        return add(name)
    host = parse_webhook_url(values["url"]).host if "url" in values else "pull"
    stem = re.sub(r"[^a-z0-9.]+", "-", host).strip(".-")[:_LONGEST_HOST] or "endpoint"
    numbers = count(1)
    while True:
        with suppress(NameTaken):
            number = next(numbers)
            return add(f"{stem}-{number}" if number > 1 else stem)
