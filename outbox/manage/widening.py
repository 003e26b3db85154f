"""What a token must not gain by changing a webhook that someone else set up."""

from collections.abc import Iterator, Mapping
from typing import Any

from outbox.endpoints.headers import is_credential
from outbox.endpoints.kinds import Target, open_target
from outbox.endpoints.options import Option, blaming
from outbox.endpoints.urls import MASK, parse_webhook_url
from outbox.errors import InvalidInput
from outbox.manage.scope import Scope
from outbox.model.endpoint import Endpoint
from outbox.model.names import DEFAULT_EXCHANGE

# The part of each option that lets a request log in at the receiver.
_LOGINS = {
    "oauth2": ("clientSecret", "the OAuth2 client secret"),
    "tls": ("clientKey", "the TLS client key"),
}


def check_credentials_stay(
    scope: Scope,
    old: Endpoint,
    new: Target,
    headers: Mapping[str, str] | None,
    options: Mapping[Option, Any],
) -> None:
    """A token cannot read stored credentials, so it must not send them to another server."""
    if not scope.restricted:
        return
    stored = open_target(old, scope.connection.box)
    if parse_webhook_url(new.secret["url"]).same_server(parse_webhook_url(stored.secret["url"])):
        return
    kept = list(_kept_logins(stored, options))
    if scope.rights.portal:  # The first release let a tenant's token keep headers, so it still may.
        kept += _kept_headers(stored.shown["headers"] if headers is None else headers)
    if kept:
        with blaming("url"):
            raise InvalidInput(
                f"the URL names another server, and stored credentials do not follow it: "
                f"give {' and '.join(kept)} again, or remove what is no longer needed"
            )


def check_catalogued(scope: Scope, endpoint: Endpoint, action: str) -> None:
    """The owner's own bindings may pass internal events, of which a portal must not get more."""
    if not scope.rights.portal:
        return
    catalogued = scope.store.event_types.keys()
    if any(
        binding.only is None
        and (binding.source != DEFAULT_EXCHANGE or binding.key not in catalogued)
        for binding in scope.store.routes.bindings(scope.tenant)
        if binding.endpoint == endpoint.id
    ):
        scope.refuse_portal(f"{action} an endpoint that may get uncatalogued event types")


def _kept_logins(stored: Target, options: Mapping[Option, Any]) -> Iterator[str]:
    given = {option.stored_name: parts or {} for option, parts in options.items() if option.parts}
    for name, (part, label) in _LOGINS.items():
        is_kept = name not in given or given[name].get(part) == MASK
        if is_kept and part in stored.options.get(name, {}):
            yield label


def _kept_headers(headers: Mapping[str, str]) -> Iterator[str]:
    for name, value in headers.items():
        if is_credential(name) and str(value).rstrip().endswith(MASK):
            yield f"the header {name}"
