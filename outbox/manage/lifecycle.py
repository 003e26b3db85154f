"""Creating, changing and removing an endpoint's document, with all that must follow."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

from outbox.delivery.pull import time_out
from outbox.endpoints.options import errors_about
from outbox.errors import Conflict, Forbidden, OutboxError
from outbox.manage.bindings import bind
from outbox.manage.endpoint_options import differences
from outbox.manage.exchanges import Exchanges
from outbox.manage.scope import Scope, check_room
from outbox.manage.token_rules import authorized, check_subscriptions, check_words
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.names import MAX_NAME, check_name
from outbox.model.topology import Binding
from outbox.store.atomic import AtomicStore

T = TypeVar("T")

MAX_ENDPOINTS = 10_000

_TRIES = 20


class NameTaken(Conflict):
    field = "name"

    def __init__(self, name: str) -> None:
        super().__init__(f"the endpoint {name!r} exists already: update it, or choose another name")


class _LostRace(Conflict):
    """Someone else changed the endpoint first."""


def create(
    scope: Scope,
    endpoint: Endpoint,
    exchange: str,
    keys: Sequence[str],
    queue: str | None = None,
) -> Endpoint:
    with errors_about("name"):
        name = check_name("the endpoint", endpoint.name)
    store = scope.store
    Exchanges(scope).get(exchange)
    check_room("endpoints", store.endpoints.count(scope.tenant) + 1, MAX_ENDPOINTS)
    endpoint = replace(endpoint, portal_name=name, created_at=scope.now())
    if scope.rights.portal:  # The customer must neither meet a name of the staff's, nor take one.
        suffix = f"-{secrets.token_hex(4)}"
        endpoint = replace(endpoint, name=name[: MAX_NAME - len(suffix)] + suffix)
    endpoint = authorized(scope, None, endpoint)
    if endpoint.portal and not scope.rights.portal:
        _check_free_in_portal(scope, endpoint)
    check_subscriptions(scope, endpoint, keys)
    with (
        scope.audited("endpoint.created", endpoint.name, kind=str(endpoint.kind)),
        scope.changing_routes(),
    ):
        if not store.endpoints.insert(endpoint, queue, by_tenant=scope.is_customer):
            raise NameTaken(name)
        # The count follows the insert, so that requests which race cannot pass the limit together.
        limit = store.tenants.limits(scope.tenant).max_endpoints
        if scope.restricted and len(scope.controlled_ids()) > limit:
            remove(scope, endpoint)
            raise Forbidden(f"you may have at most {limit:,} endpoints: delete one first")
        if keys:
            try:
                bind(scope, [Binding(exchange, key, endpoint=endpoint.id) for key in keys])
            except OutboxError:
                remove(scope, endpoint)
                raise
    return endpoint


def change(scope: Scope, endpoint: Endpoint, edit: Callable[[Endpoint], Endpoint]) -> Endpoint:
    """Apply `edit` to the latest revision, so that no concurrent change is lost."""
    return _on_latest(scope, endpoint, lambda old: _save(scope, authorized(scope, old, edit(old))))


def update(
    scope: Scope,
    endpoint: Endpoint,
    edit: Callable[[Scope, Endpoint], Endpoint],
    revision: int | None,
    source: str,
    keys: Sequence[str] | None,
) -> Endpoint:
    """Change the endpoint and its keys from `source`. The audit log gets only what differs."""

    def write(scope: Scope, old: Endpoint) -> Endpoint:
        check_revision(old, revision)
        new = authorized(scope, old, edit(scope, old))
        if new.portal and not old.portal:
            _check_free_in_portal(scope, new)
        changes = differences(scope, old, new)
        bindings = scope.store.bindings
        bound = set() if keys is None else bindings.keys_of(scope.tenant, source, old.id)
        if keys is not None and bound != set(keys):
            check_words(scope, set(keys) - bound)
            check_subscriptions(scope, old, set(keys) - bound)
            changes["keys"] = {"old": sorted(bound), "new": sorted(keys)}
        stored = old
        if changes or new.portal_options != old.portal_options:
            with scope.audited("endpoint.updated", old.name, fields=[*changes], **changes):
                stored = _save(scope, new)
        # Without a transaction, a refusal of the keys must not take the entry back.
        with scope.changing_routes():
            if keys is not None:
                _replace_keys(scope, old, source, bound, keys)
        return stored

    if keys is None or scope.store.schema.is_standalone():
        return _on_latest(scope, endpoint, partial(write, scope))
    # In one transaction, two edits cannot mix their bindings.
    connection = copy(scope.connection)
    connection.store = store = AtomicStore(scope.store, connection.settings)
    inner = replace(scope, connection=connection)
    return store.atomically(lambda: _on_latest(inner, endpoint, partial(write, inner)), commit=True)


def start_backfill(scope: Scope, endpoint: Endpoint, since: datetime, until: datetime) -> None:
    """A backfill that is running is widened to cover both periods. The poller carries it out.

    The staff's replaces a portal's instead. It follows more bindings, whose history must not be
    sent for a period that the customer chose.
    """

    def write(latest: Endpoint) -> None:
        state = {"since": since, "until": until, "reached": since, "examined": 0, "created": 0}
        state["byPortal"] = scope.rights.portal or None
        if (old := latest.backfill) and "running" in old:
            if old.get("byPortal") == state["byPortal"]:
                state = dict(old if old["since"] <= since else state | {"created": old["created"]})
                state["until"] = max(until, old["until"])
            elif scope.rights.portal:
                raise Conflict("somebody else's backfill of the endpoint is running: let it finish")
        if not scope.store.backfills.save_if_unchanged(latest, state):
            raise _LostRace

    _on_latest(scope, endpoint, write)


def check_revision(endpoint: Endpoint, revision: int | None) -> None:
    if revision not in (None, endpoint.revision):
        raise Conflict(
            "the endpoint has changed since it was read, so nothing was done: look at it again"
        )


def _on_latest(scope: Scope, endpoint: Endpoint, write: Callable[[Endpoint], T]) -> T:
    """Call `write` with the endpoint, and with its latest revision after each race that it lost."""
    name = scope.name_of(endpoint)
    for _ in range(_TRIES):
        with suppress(_LostRace):
            return write(endpoint)
        latest = scope.store.endpoints.get(endpoint.id)
        if latest is None or not scope.controls(latest):  # The winner may have hidden it.
            raise scope.missing("endpoint", name)
        endpoint = latest
    raise Conflict(f"the endpoint {name!r} keeps being changed by others: try again")


def _save(scope: Scope, endpoint: Endpoint) -> Endpoint:
    if stored := scope.store.endpoints.reconfigure(endpoint):
        return stored
    raise _LostRace


def _check_free_in_portal(scope: Scope, endpoint: Endpoint) -> None:
    name = endpoint.portal_name
    rival = scope.store.endpoints.find_in_portal(scope.tenant, name)
    if rival and rival.name != endpoint.name:
        raise Conflict(
            f"the portal shows {rival.name!r} as {name!r} already: keep this one hidden, or "
            "add it under another name"
        )


def _replace_keys(
    scope: Scope, endpoint: Endpoint, exchange: str, stored: set[str], keys: Sequence[str]
) -> None:
    """New bindings come before old ones go, so an event that both match is never missed."""
    if new := [key for key in keys if key not in stored]:
        bind(scope, [Binding(exchange, key, endpoint=endpoint.id) for key in new])
    for key in stored.difference(keys):
        scope.store.bindings.remove(scope.tenant, Binding(exchange, key, endpoint=endpoint.id))


def remove(scope: Scope, endpoint: Endpoint) -> None:
    store = scope.store
    store.bindings.remove_to_endpoint(endpoint.id)
    store.routes.changed(endpoint.tenant)
    # Should we stop just after the delete, the leader still frees the blocked lines, and ends them.
    once_deleted = scope.now() + timedelta(seconds=3 * scope.settings.mongo_timeout)
    store.deliveries.settle_blocked_lines(endpoint.id, once_deleted)
    if endpoint.is_hidden:
        store.tenants.keep_hidden(endpoint.id)
    store.endpoints.delete(endpoint.id)
    if endpoint.kind is Kind.PULL:  # Its consumers can no longer answer.
        held = store.delivery_queries.claims_of(endpoint.id)
        time_out(store, scope.settings, held, {endpoint.id: endpoint})
    store.bindings.remove_to_endpoint(endpoint.id)  # A bind may have raced.
    store.routes.changed(endpoint.tenant)
    while store.deliveries.fail_for_deleted_endpoint(
        endpoint.id, scope.now(), scope.settings.batch_size
    ):
        pass
    store.deliveries.settle_blocked_lines(endpoint.id, scope.now())
