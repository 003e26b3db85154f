"""Creating, changing and removing an endpoint's document, with all that must follow."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta

from outbox.errors import Conflict, InvalidInput, OutboxError
from outbox.manage.bindings import bind
from outbox.manage.exchanges import Exchanges
from outbox.manage.scope import Scope, check_room
from outbox.model.endpoint import Endpoint, check_limits
from outbox.model.names import check_name
from outbox.model.topology import Binding, check_binding_key
from outbox.senders.targets import Target

MAX_ENDPOINTS = 10_000
MAX_KEYS = 1000

_TRIES = 20


def with_target(scope: Scope, endpoint: Endpoint, target: Target) -> Endpoint:
    sealed = scope.backend.box.seal(endpoint.id, target.secret)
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
    db = scope.db
    Exchanges(scope).get(exchange)
    check_room("endpoints", db.endpoints.count(scope.tenant) + 1, MAX_ENDPOINTS)
    endpoint = replace(endpoint, created_at=scope.now())
    if not db.endpoints.insert(endpoint, queue):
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
        if stored := scope.db.endpoints.reconfigure(edited):
            return stored
        if not (latest := scope.db.store.endpoints.load([endpoint.id])):
            raise scope.missing("endpoint", endpoint.name)
        endpoint = latest[endpoint.id]
    raise Conflict(f"the endpoint {endpoint.name!r} keeps being changed by others: try again")


def remove(scope: Scope, endpoint: Endpoint) -> None:
    db = scope.db
    store = db.store
    db.bindings.remove_to_endpoint(endpoint.id)
    scope.routes_changed()
    # Should we stop just after the delete, the leader still frees the blocked lines, and ends them.
    once_deleted = scope.now() + timedelta(seconds=3 * db.settings.mongo_timeout)
    store.replays.reconsider_blocked_lines(endpoint.id, once_deleted)
    db.endpoints.delete(endpoint.id)
    db.bindings.remove_to_endpoint(endpoint.id)  # any that raced with us
    scope.routes_changed()
    while store.deliveries.fail_for_deleted_endpoint(
        endpoint.id, scope.now(), db.settings.batch_size
    ):
        pass
    store.replays.reconsider_blocked_lines(endpoint.id, scope.now())


def _check_options(endpoint: Endpoint) -> None:
    check_limits(endpoint.max_concurrency, endpoint.rate_limit)
    if not isinstance(endpoint.block_on_failure, bool):
        raise InvalidInput("block_on_failure must be True or False")
