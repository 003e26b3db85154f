"""Turns a caller's fields and options into an endpoint's target, options and sealed secrets."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from outbox.endpoints.kinds import Target, spec_of
from outbox.endpoints.options import ALL_OPTIONS, Option
from outbox.endpoints.webhook import credentials
from outbox.errors import InvalidInput
from outbox.manage.scope import Scope
from outbox.model.endpoint import Endpoint

_BY_NAME = {one.name: one for one in ALL_OPTIONS}
# Free text, such as a transform or a description, may quote a key or a URL.
_NEVER_SECRET = {one.name for one in ALL_OPTIONS if one.is_limit} | {
    *("method", "timeout", "retry_schedule", "success_statuses", "batch")
}


def check_options(kind: str, given: Mapping[str, Any]) -> dict[Option, Any]:
    checked = {}
    for name, value in given.items():
        if name not in _BY_NAME:
            close = difflib.get_close_matches(name, _BY_NAME, 1)
            advice = f": did you mean {close[0]}?" if close else ""
            raise TypeError(f"unexpected keyword argument {name!r}{advice}")
        if _BY_NAME[name] in spec_of(kind).options:
            checked[_BY_NAME[name]] = _BY_NAME[name].checked(value)
        elif value is not None:
            raise InvalidInput(f"{name} cannot be set on an endpoint of kind {kind}")
    return checked


def retargeted(scope: Scope, endpoint: Endpoint, fields: Mapping[str, Any]) -> Target:
    """The endpoint's target with these fields changed. `url` stands for any kind's address."""
    spec, settings = spec_of(endpoint.kind), scope.settings
    target = scope.open(endpoint)
    changeable = {one.name: one for one in spec.fields if one.changeable}
    if spec.fields:
        changeable["url"] = spec.fields[0]
    if foreign := fields.keys() - changeable.keys():
        raise InvalidInput(f"{min(foreign)} cannot be set on an endpoint of kind {endpoint.kind}")
    if not fields:
        return target
    if spec.change:
        return replace(spec.change(settings, target, **fields), options=target.options)
    assert spec.build
    # A value that comes back as it was shown may be masked, and keeps what is stored.
    changes = {
        changeable[name].name: value
        for name, value in fields.items()
        if value != target.shown.get(changeable[name].stored_name)
    }
    return replace(spec.build(settings, **spec.values(target) | changes), options=target.options)


def configured(
    scope: Scope, old: Endpoint, target: Target | None, options: Mapping[Option, Any]
) -> Endpoint:
    """The endpoint with these options, of which None removes one.

    Without `target` its secrets stay sealed as they are, so changing a limit needs no key.
    """
    limits = {one.name: value for one, value in options.items() if one.is_limit}
    stored, secrets = dict(old.options), dict(target.options) if target else {}
    for one, value in options.items():
        name = one.stored_name
        if value is None:
            stored.pop(name, None)
            secrets.pop(name, None)
        elif one.parts:
            networks = scope.settings.allow_networks
            secrets[name] = credentials.merge(one, value, secrets.get(name, {}), networks)
            stored[name] = credentials.masked(one, secrets[name])
        elif not one.is_limit:
            stored[name] = one.stored(value)
    new = replace(old, options=stored, **limits)
    if target is None:
        return new
    credentials.check_one_login(target.secret, secrets)
    secret = target.secret | ({"options": secrets} if secrets else {})
    sealed = scope.box.seal(new.id, secret)
    return replace(new, target=target.shown, sealed=sealed)


def differences(scope: Scope, old: Endpoint, new: Endpoint) -> dict[str, object]:
    """Name each field and option that differs, with both values unless they may hold a secret."""

    def values_of(endpoint: Endpoint) -> dict[str, Any]:
        values = {one.name: one.stored(one.value_in(endpoint)) for one in ALL_OPTIONS}
        if old.sealed == new.sealed:
            return values
        target = scope.open(endpoint)
        sealed = {one.name: target.options.get(one.stored_name) for one in ALL_OPTIONS if one.parts}
        return spec_of(endpoint.kind).values(target) | values | sealed

    before, after = values_of(old), values_of(new)
    return {
        name: {"old": before.get(name), "new": after.get(name)} if name in _NEVER_SECRET else None
        for name in before | after
        if before.get(name) != after.get(name)
    }
