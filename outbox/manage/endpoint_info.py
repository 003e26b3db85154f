"""An endpoint as management shows it."""

from dataclasses import fields
from datetime import datetime
from typing import Any

from outbox.endpoints.kinds import spec_of
from outbox.endpoints.options import OPTIONS
from outbox.manage.views import EndpointInfo
from outbox.model.endpoint import Endpoint, Kind

_FOR_ITS_CONTROLLER: dict[str, Any] = {"target": {}, "disabled_reason": None, "last_error": None}


def info_of(endpoint: Endpoint, now: datetime, *, in_control: bool) -> EndpointInfo:
    """A caller who does not control the endpoint sees neither its target nor its errors."""
    names = (one.name for one in fields(EndpointInfo))
    values: dict[str, Any] = {name: getattr(endpoint, name, None) for name in names}
    values["health"] = endpoint.health(now)
    values["held"] = endpoint.is_held(now) or endpoint.probe_at is not None
    if in_control or endpoint.kind == Kind.HANDLER:
        values["destination"] = spec_of(endpoint.kind).describe(endpoint.target)
    else:
        values["destination"] = "Managed by the administrator"
    return EndpointInfo(**values | ({} if in_control else _FOR_ITS_CONTROLLER))


def facts(info: EndpointInfo) -> list[tuple[str, str]]:
    """A label and a text for each option that is set."""
    values = ((one.label, getattr(info, one.name)) for one in OPTIONS)
    return [(label, "yes" if value is True else f"{value:,g}") for label, value in values if value]
