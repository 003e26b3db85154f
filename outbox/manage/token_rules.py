"""What a token may make of endpoints and routes. The administrator is bound by none of this."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from outbox.endpoints.headers import is_credential
from outbox.endpoints.kinds import Target
from outbox.endpoints.options import ALL_OPTIONS, InvalidOption, Option
from outbox.endpoints.urls import MASK, parse_webhook_url
from outbox.errors import Conflict, Forbidden, InvalidInput, RateLimited
from outbox.manage.scope import Scope
from outbox.model.customer_errors import for_customer, without_internal_names
from outbox.model.delivery import TRANSFORM_FAILED, is_transform_failure
from outbox.model.endpoint import DEFAULT_MAX_CONCURRENCY, Endpoint
from outbox.model.names import DEFAULT_EXCHANGE
from outbox.model.topology import Binding
from outbox.routing import RoutingTable

TEST_BURST = 5
MAX_KEY_WORDS = 16
MAX_WILDCARDS = 4
BINDINGS_PER_ENDPOINT = 100

_NEW_SUBSCRIBER = "new"  # No endpoint has this id.
# A customer may always change the description, and how requests log in at their own receiver.
_OWN = ("description", "oauth2", "tls", "legacy_signature")
_LOCKABLE = [one for one in ALL_OPTIONS if one.name not in _OWN]
# The part of each option that lets a request log in at the receiver.
_LOGINS = {
    "oauth2": ("clientSecret", "the OAuth2 client secret"),
    "tls": ("clientKey", "the TLS client key"),
    "legacySignature": ("secret", "the legacy signature's secret"),
}


def default_options(scope: Scope) -> dict[str, Any]:
    """Return the options in which a new endpoint of this caller differs from the usual."""
    if not scope.restricted:
        return {}
    limits = scope.store.tenants.limits(scope.tenant)
    options: dict[str, Any] = {"portal": True} if scope.rights.portal else {}
    if limits.max_concurrency < DEFAULT_MAX_CONCURRENCY:
        options["max_concurrency"] = limits.max_concurrency
    if limits.max_timeout < scope.settings.request_timeout:
        options["timeout"] = limits.max_timeout
    return options


def locked_options(endpoint: Endpoint) -> set[str]:
    """Return the options that were set outside the portal, and that a portal cannot change."""
    locked = {one.name for one in _LOCKABLE if one.value_in(endpoint) != one.default}
    locked -= endpoint.portal_options
    # A filter reads the whole payload, so it could probe for what the transform leaves out.
    return locked | {"portal"} | ({"filter"} if "transform" in locked else set())


def shown_error(scope: Scope, error: str | None) -> str | None:
    """A transform may have been the staff's, and its error may quote it or what it left out."""
    if scope.rights.portal and is_transform_failure(error):
        return TRANSFORM_FAILED
    if error and scope.restricted:
        error = without_internal_names(error)
    return for_customer(error) if error and scope.rights.portal else error


def authorized(scope: Scope, old: Endpoint | None, new: Endpoint) -> Endpoint:
    """Check a new or changed endpoint, and return it with a note of what the portal has set."""
    if scope.restricted:
        _check_limits(scope, old, new)
    if not scope.rights.portal:
        return new
    changed = {
        one.name
        for one in _LOCKABLE
        if one.stored(one.value_in(new)) != one.stored(one.value_in(old) if old else one.default)
    }
    if old:
        check_unlocked(scope, old, changed)
    return replace(new, portal=True, portal_options=new.portal_options | changed - {"portal"})


def check_unlocked(scope: Scope, endpoint: Endpoint, names: set[str]) -> None:
    """Call it also for a hidden value that stays the same, or the answer confirms a guess."""
    if scope.rights.portal and (refused := names & locked_options(endpoint)):
        raise Forbidden(f"the option {min(refused)} was set for you: ask us to change it")


def check_words(scope: Scope, keys: Collection[str]) -> None:
    """The poller keeps every tenant's bindings in memory, with an entry for each word."""
    if any(key.isspace() for key in keys):
        raise InvalidInput("a binding key is only white space: give a pattern such as order.*")
    for words in (key.split(".") for key in keys if scope.restricted):
        if len(words) > MAX_KEY_WORDS or words.count("*") + words.count("#") > MAX_WILDCARDS:
            raise Forbidden(
                f"a binding key may have at most {MAX_KEY_WORDS} words, and {MAX_WILDCARDS} of "
                "them wildcards: end it with .#"
            )


def check_binding_count(scope: Scope) -> None:
    """Call it after the write, so that requests which race cannot pass the limit together."""
    limit = BINDINGS_PER_ENDPOINT * scope.store.tenants.limits(scope.tenant).max_endpoints
    if scope.store.bindings.count_of_tokens(scope.tenant, portal=scope.rights.portal) > limit:
        raise Forbidden(f"you may have at most {limit:,} bindings: delete some, or use patterns")


def check_unprotected(scope: Scope, exchange_or_binding: str | Binding, action: str) -> None:
    """A token must leave alone what leads events to the administrator's own endpoints."""
    if not scope.restricted:
        return
    store = scope.store
    endpoint_ids = store.endpoints.ids_of_deployment(scope.tenant)
    protected: set[str | Binding] = {*store.bindings.sources_of(scope.tenant, endpoint_ids)}
    between = store.bindings.between_exchanges(scope.tenant)
    unvisited = {binding for binding, by_token in between.items() if not by_token}
    while leading := {binding for binding in unvisited if binding.exchange in protected}:
        unvisited -= leading
        protected |= leading | {binding.source for binding in leading}
    if exchange_or_binding in protected:
        raise Forbidden(
            f"only the administrator may {action}, since it leads to an endpoint of the deployment"
        )


def check_test_rate(scope: Scope) -> None:
    if not scope.restricted:
        return
    tenants = scope.store.tenants
    rate = tenants.limits(scope.tenant).test_rate
    if wait := tenants.use_test_rate(scope.tenant, 1 / rate, TEST_BURST / rate, scope.now()):
        raise RateLimited(f"tests are limited to {rate:,g} a second: wait a moment", wait)


def check_subscriptions(scope: Scope, endpoint: Endpoint, new_keys: Collection[str] = ()) -> None:
    """Call it before a change to an endpoint's bindings, and before its deletion.

    What a filter or a transform of the staff's leaves out must not reach the customer another way.
    """
    if not scope.rights.portal:
        return
    if is_screened(endpoint):
        raise Forbidden(
            "this endpoint's event types were set for you: ask us to change or delete it"
        )
    endpoints = scope.store.endpoints.load(scope.controlled_ids() if new_keys else ())
    if not (screened := {id_ for id_, one in endpoints.items() if is_screened(one)}):
        return
    # Other keys would let the customer guess at the staff's bindings between exchanges.
    if not set(new_keys) <= scope.store.event_types.keys():
        raise Forbidden("some event types were set up for you: choose the others one by one")
    routes = scope.store.routes
    bindings = [
        one for one in routes.bindings(scope.tenant) if one.exchange or one.endpoint in screened
    ]
    bindings += [
        Binding(DEFAULT_EXCHANGE, key, _NEW_SUBSCRIBER, to_tenant=True) for key in new_keys
    ]
    table = RoutingTable(routes.exchanges(scope.tenant), bindings)
    # An event that is published on another exchange may come to the default one too.
    sources = {DEFAULT_EXCHANGE, *(binding.source for binding in bindings if binding.exchange)}
    for key in new_keys:
        reached = (table.route(source, key) for source in sources)
        if any(_NEW_SUBSCRIBER in ids and screened.intersection(ids) for ids in reached):
            raise Forbidden(f"{key} was set up for you on another endpoint: ask us to add it here")


def check_no_filter_of_customer(endpoint: Endpoint) -> None:
    """Call it when the staff set a transform."""
    if endpoint.transform and endpoint.filter and "filter" in endpoint.portal_options:
        raise Conflict(
            "the customer has set a filter, which could test what this transform leaves out: "
            "in the same change, remove the filter or set it yourself (in a form, by editing it)"
        )


def check_preview(scope: Scope, endpoint: Endpoint) -> None:
    """Samples would spell out the staff's filter or transform, and an error may quote it."""
    if scope.rights.portal and is_screened(endpoint):
        raise Forbidden("this endpoint's filter or transform was set for you: send a test instead")


def check_backfill(scope: Scope, endpoint: Endpoint) -> None:
    """A binding of the staff may pass internal events, whose history is not the customer's."""
    if scope.rights.portal and any(
        binding.endpoint == endpoint.id and binding.only is None
        for binding in scope.store.routes.bindings(scope.tenant)
    ):
        scope.refuse_portal("backfill an endpoint that has a binding from outside the portal")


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
    stored = scope.open(old)
    given = {option.stored_name: parts or {} for option, parts in options.items() if option.parts}
    shown = old.options.get("oauth2", {})
    oauth2 = given.get("oauth2", shown)
    # A token server may go by a key in its URL or by the client certificate, and not by the secret.
    in_url = ["the token URL"] if MASK in oauth2.get("tokenUrl", "") else []
    if not parse_webhook_url(new.secret["url"]).same_server(
        parse_webhook_url(stored.secret["url"])
    ):
        headers = stored.shown["headers"] if headers is None else headers
        kept = [*_kept_logins(stored, given, *_LOGINS), *in_url, *_kept_headers(headers)]
        _refuse("url", "the URL names another server", kept)
    if oauth2 and oauth2 != shown:
        kept = [*_kept_logins(stored, given, "oauth2", "tls"), *in_url]
        _refuse("oauth2.token_url", "this asks for another token, or at another server", kept)


def _refuse(field: str, cause: str, kept: list[str]) -> None:
    if kept:
        raise InvalidOption(
            f"{cause}, and stored credentials do not follow it: "
            f"give {' and '.join(kept)} again, or remove what is no longer needed",
            field,
        )


def is_screened(endpoint: Endpoint) -> bool:
    """Whether a filter or a transform of the staff's keeps something from the customer."""
    return not locked_options(endpoint).isdisjoint(("filter", "transform"))


def _check_limits(scope: Scope, old: Endpoint | None, new: Endpoint) -> None:
    """A value that is over its limit already may stay, since the administrator may have set it."""
    limits = scope.store.tenants.limits(scope.tenant)
    cap, timeout = new.max_concurrency, new.timeout or scope.settings.request_timeout
    if cap > limits.max_concurrency and not (old and old.max_concurrency == cap):
        raise Forbidden(
            f"the concurrency cap may be at most {limits.max_concurrency:,}, not {cap:,}: "
            "choose a lower one, or ask the administrator"
        )
    if timeout > limits.max_timeout and not (old and old.timeout == new.timeout):
        raise Forbidden(
            f"the timeout may be at most {limits.max_timeout:g}s, not {timeout:g}s: "
            "choose a shorter one, or ask the administrator"
        )


def _kept_logins(stored: Target, given: Mapping[str, Any], *names: str) -> Iterator[str]:
    for name in names:
        part, label = _LOGINS[name]
        is_kept = name not in given or given[name].get(part) == MASK
        if is_kept and part in stored.options.get(name, {}):
            yield label


def _kept_headers(headers: Mapping[str, str]) -> Iterator[str]:
    for name, value in headers.items():
        if is_credential(name) and str(value).rstrip().endswith(MASK):
            yield f"the header {name}"
