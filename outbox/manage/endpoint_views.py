"""An endpoint as management shows it."""

from collections.abc import Iterator
from dataclasses import fields, replace
from datetime import datetime
from typing import Any

from cryptography import x509

from outbox.endpoints.kinds import KINDS, spec_of
from outbox.endpoints.options import ALL_OPTIONS
from outbox.endpoints.text import to_text
from outbox.manage.scope import Scope
from outbox.manage.token_rules import locked_options, shown_error
from outbox.manage.views import BackfillInfo, EndpointInfo
from outbox.model.endpoint import Endpoint, Kind

_OPTION_NAMES = {one.name for one in ALL_OPTIONS}


def info_of(scope: Scope, endpoint: Endpoint, now: datetime) -> EndpointInfo:
    """A caller who does not control the endpoint sees only its limits and its health."""
    in_control = scope.controls(endpoint)
    hidden = locked_options(endpoint) if scope.rights.portal else set()
    values: dict[str, Any] = {
        one.name: getattr(endpoint, one.name, None)
        for one in fields(EndpointInfo)
        if one.name not in _OPTION_NAMES
    }
    for one in ALL_OPTIONS:
        is_shown = one.is_limit or (in_control and one.name not in hidden)
        values[one.name] = one.value_in(endpoint) if is_shown else None
    values |= {name: shown_error(scope, values[name]) for name in ("last_error", "problem")}
    target = dict(endpoint.target)
    if not in_control:
        destination = "Handler" if endpoint.kind is Kind.HANDLER else "Managed by the administrator"
    elif endpoint.kind in KINDS and (target or endpoint.kind is Kind.PULL):
        destination = spec_of(endpoint.kind).describe(target)
    else:
        destination = "Unknown to this release"
    values |= {
        "name": scope.name_of(endpoint),
        "target": target,
        "destination": destination,
        "health": endpoint.health(now),
        "held": is_held(endpoint, now),
        "backfill": endpoint.backfill and backfill_info(scope, endpoint),
    }
    if not in_control:
        values |= {"target": {}} | dict.fromkeys(("disabled_reason", "last_error", "problem"))
    return EndpointInfo(**values)


def backfill_info(scope: Scope, endpoint: Endpoint) -> BackfillInfo:
    """The progress would tell a portal how many internal events there are, and when they came."""
    state = endpoint.backfill or {}
    info = BackfillInfo.of_row(state, running="running" in state)
    if not scope.rights.portal:
        return info
    return replace(info, examined=info.created, reached=info.since if info.running else info.until)


def is_held(endpoint: Endpoint, now: datetime) -> bool:
    return endpoint.is_held(now) or endpoint.probe_at is not None


def facts(info: EndpointInfo) -> Iterator[tuple[str, str]]:
    """A label and a text for each option that is set."""
    for one in ALL_OPTIONS:
        if (value := getattr(info, one.name)) is None or value is False:
            continue
        if not one.parts:
            yield one.label, "yes" if value is True else to_text(value)
        for part in one.parts:
            if text := value.get(part.stored_name):
                is_certificate = part.lines and not part.secret
                yield part.label, _summary(text) if is_certificate else to_text(text)


def _summary(pem: str) -> str:
    first = x509.load_pem_x509_certificates(pem.encode())[0]
    return f"{first.subject.rfc4514_string()}, valid until {first.not_valid_after_utc:%Y-%m-%d}"
