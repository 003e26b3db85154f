"""Creating, changing and removing an endpoint's document, with all that must follow."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta

from outbox.endpoints.targets import Target
from outbox.errors import Conflict, InvalidInput, OutboxError
from outbox.manage.bindings import bind
from outbox.manage.exchanges import Exchanges
from outbox.manage.scope import Scope, check_room
from outbox.model.endpoint import Endpoint, check_limits
from outbox.model.names import check_name
from outbox.model.topology import Binding, check_binding_key

MAX_ENDPOINTS = 10_000
MAX_KEYS = 1000

_TRIES = 20


def with_target(scope: Scope, endpoint: Endpoint, target: Target) -> Endpoint:
    sealed = scope.connection.box.seal(endpoint.id, target.secret)
    return replace(endpoint, target=target.shown, sealed=sealed)


def create(
    scope: Scope,
    endpoint: Endpoint,
    exchange: str,
    keys: str | Iterable[str],
    queue: str | None = None,
) -> Endpoint:
    check_name("the endpoint", endpoint.name)
    _check_options(endpoint)
    patterns = dict.fromkeys(map(check_binding_key, [keys] if isinstance(keys, str) else keys))
    if len(patterns) > MAX_KEYS:
        raise InvalidInput(f"keys has over {MAX_KEYS:,} entries, the limit: bind the rest later")
    store = scope.store
    Exchanges(scope).get(exchange)
    check_room("endpoints", store.endpoint_catalog.count(scope.tenant) + 1, MAX_ENDPOINTS)
    endpoint = replace(endpoint, created_at=scope.now())
    if not store.endpoint_catalog.insert(endpoint, queue):
        scope.routes_changed()  # an earlier try may have died just before that
        raise Conflict(
            f"the endpoint {endpoint.name!r} exists already: update it, or choose another name"
        )
    if patterns:
        try:
            bind(scope, [Binding(exchange, key, endpoint=endpoint.id) for key in patterns])
        except OutboxError:
            remove(scope, endpoint)
            raise
    return endpoint


def change(scope: Scope, endpoint: Endpoint, edit: Callable[[Endpoint], Endpoint]) -> Endpoint:
    """Apply `edit` to the latest revision, so that no concurrent change is lost."""
    for _ in range(_TRIES):
        edited = edit(endpoint)
        _check_options(edited)
        if stored := scope.store.endpoint_catalog.reconfigure(edited):
            return stored
        if not (latest := scope.store.endpoints.load([endpoint.id])):
            raise scope.missing("endpoint", endpoint.name)
        endpoint = latest[endpoint.id]
    raise Conflict(f"the endpoint {endpoint.name!r} keeps being changed by others: try again")


def remove(scope: Scope, endpoint: Endpoint) -> None:
    store = scope.store
    store.bindings.remove_to_endpoint(endpoint.id)
    scope.routes_changed()
    # Should we stop just after the delete, the leader still frees the blocked lines, and ends them.
    once_deleted = scope.now() + timedelta(seconds=3 * scope.connection.settings.mongo_timeout)
    store.deliveries.settle_blocked_lines(endpoint.id, once_deleted)
    store.endpoint_catalog.delete(endpoint.id)
    store.bindings.remove_to_endpoint(endpoint.id)  # any that raced with us
    scope.routes_changed()
    while store.deliveries.fail_for_deleted_endpoint(
        endpoint.id, scope.now(), scope.connection.settings.batch_size
    ):
        pass
    store.deliveries.settle_blocked_lines(endpoint.id, scope.now())


def _check_options(endpoint: Endpoint) -> None:
    check_limits(endpoint.max_concurrency, endpoint.rate_limit)
    if not isinstance(endpoint.block_on_failure, bool):
        raise InvalidInput("block_on_failure must be True or False")
