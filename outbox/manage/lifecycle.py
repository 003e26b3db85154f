"""Creating, changing and removing an endpoint's document, with all that must follow."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta

from outbox.endpoints.kinds import Target
from outbox.errors import Conflict, OutboxError
from outbox.manage.bindings import bind
from outbox.manage.exchanges import Exchanges
from outbox.manage.scope import Scope, check_room
from outbox.model.endpoint import Endpoint
from outbox.model.names import check_name
from outbox.model.topology import Binding

MAX_ENDPOINTS = 10_000

_TRIES = 20


def with_target(scope: Scope, endpoint: Endpoint, target: Target) -> Endpoint:
    sealed = scope.connection.box.seal(endpoint.id, target.secret)
    return replace(endpoint, target=target.shown, sealed=sealed)


def create(
    scope: Scope,
    endpoint: Endpoint,
    exchange: str,
    keys: Iterable[str],
    queue: str | None = None,
) -> Endpoint:
    check_name("the endpoint", endpoint.name)
    store = scope.store
    Exchanges(scope).get(exchange)
    check_room("endpoints", store.endpoint_catalog.count(scope.tenant) + 1, MAX_ENDPOINTS)
    endpoint = replace(endpoint, created_at=scope.now())
    if not store.endpoint_catalog.insert(endpoint, queue):
        scope.routes_changed()  # an earlier try may have died just before that
        raise Conflict(
            f"the endpoint {endpoint.name!r} exists already: update it, or choose another name"
        )
    if keys:
        try:
            bind(scope, [Binding(exchange, key, endpoint=endpoint.id) for key in keys])
        except OutboxError:
            remove(scope, endpoint)
            raise
    return endpoint


def change(scope: Scope, endpoint: Endpoint, edit: Callable[[Endpoint], Endpoint]) -> Endpoint:
    """Apply `edit` to the latest revision, so that no concurrent change is lost."""
    for _ in range(_TRIES):
        if stored := scope.store.endpoint_catalog.reconfigure(edit(endpoint)):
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
