"""The form with which a customer adds or changes an endpoint, and ticks its event types."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from starlette.responses import Response

from outbox.errors import Conflict, Forbidden, InvalidInput
from outbox.manage.views import EndpointInfo
from outbox.web.dashboard.forms import read_headers, read_revision
from outbox.web.dashboard.portal.endpoints import subscriptions
from outbox.web.dashboard.portal.event_types import EVERY_TYPE, catalogue
from outbox.web.dashboard.portal.request import PortalRequest

_FIELDS = ("url", "name", "description", "keys", "headers")
_LONGEST_HOST = 100


def show_new(request: PortalRequest) -> Response:
    return _form(request, None, {}, [])


def add(request: PortalRequest) -> Response:
    endpoints = request.admin.endpoints
    options, errors = _read(request)
    if not errors:
        typed = request.form.get("name", "").strip()
        try:
            endpoint = _add_as_one_of(
                request, [typed] if typed else _names(options["url"]), options
            )
        except Conflict:
            errors["name"] = f"the name {typed!r} is taken: use another"
        except Forbidden as error:  # The tenant has as many endpoints as it may.
            if not request.may_manage:
                raise
            errors[""] = str(error)
        except InvalidInput as error:
            errors[_field_of(error)] = str(error)
        else:
            secret = endpoints.secret(endpoint.name)
            return request.page("secret", endpoint=endpoint, secret=secret, overlap=None)
    return _form(request, None, request.form, request.form.getlist("keys"), errors)


def show_edit(request: PortalRequest) -> Response:
    endpoint = request.admin.endpoints.get(request.path("name"))
    headers, keys = endpoint.target["headers"], subscriptions(request)
    values = {
        "url": endpoint.target["url"],
        "description": endpoint.description or "",
        "headers": "\n".join(f"{name}: {value}" for name, value in headers.items()),
        "revision": endpoint.revision,
        "shown_keys": json.dumps(keys),
    }
    return _form(request, endpoint, values, keys)


def edit(request: PortalRequest) -> Response:
    endpoints, name = request.admin.endpoints, request.path("name")
    # Binding a key does not raise the revision, so the keys are compared as well.
    if request.may_manage and request.form.get("shown_keys") != json.dumps(subscriptions(request)):
        raise Conflict(
            "the endpoint's event types have changed since this form was opened, so nothing was "
            "saved: open its Edit page again"
        )
    options, errors = _read(request)
    if not errors:
        try:
            endpoints.update(name, revision=read_revision(request.form), **options)
        except InvalidInput as error:
            errors[_field_of(error)] = str(error)
        else:
            return request.redirect(request.links.to("endpoints", name), "saved")
    return _form(request, endpoints.get(name), request.form, request.form.getlist("keys"), errors)


def _read(request: PortalRequest) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the options for `Admin`, and a message for each field that cannot be read."""
    form, errors = request.form, {}
    keys = form.getlist("keys")
    options: dict[str, Any] = {
        "url": form.get("url", "").strip(),
        "description": form.get("description", "").strip() or None,
        "keys": [EVERY_TYPE] if EVERY_TYPE in keys else keys,
    }
    if not keys:
        errors["keys"] = "tick at least one event type"
    try:
        options["headers"] = read_headers(form.get("headers", ""))
    except InvalidInput as error:
        errors["headers"] = str(error)
    return options, errors


def _field_of(error: InvalidInput) -> str:
    """An error that belongs to no field of this form goes above it, under the empty name."""
    field = getattr(error, "field", "")
    return field if field in _FIELDS else ""


def _names(url: str) -> Iterator[str]:
    """Yield the URL's host as a name, and then the same with each number."""
    host = ""
    with suppress(ValueError):  # `Admin` refuses such a URL, and says why.
        host = urlsplit(url).hostname or ""
    stem = re.sub(r"[^a-z0-9.]+", "-", host).strip(".-")[:_LONGEST_HOST] or "endpoint"
    yield stem
    yield from (f"{stem}-{number}" for number in count(2))


def _add_as_one_of(
    request: PortalRequest, names: Iterable[str], options: dict[str, Any]
) -> EndpointInfo:
    """Only an attempt tells whether a name is free, since some endpoints are hidden."""
    for name in names:
        with suppress(Conflict):
            return request.admin.endpoints.add(name, **options)
    raise Conflict("the name is taken")


def _form(
    request: PortalRequest,
    endpoint: EndpointInfo | None,
    values: Mapping[str, object],
    ticked: Sequence[str],
    errors: Mapping[str, str] | None = None,
) -> Response:
    event_types = catalogue(request)
    offered = {EVERY_TYPE, *(one.name for one in event_types)}
    return request.page(
        "endpoint_form",
        http_status=400 if errors else 200,
        endpoint=endpoint,
        values=values,
        errors=errors or {},
        event_types=event_types,
        ticked=ticked,
        # Saving the form must not drop a pattern that was bound through the API.
        patterns=[key for key in ticked if key not in offered],
    )
