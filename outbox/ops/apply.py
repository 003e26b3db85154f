"""Makes a tenant's exchanges, endpoints and bindings what a file declares, in one transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from outbox.endpoints import targets
from outbox.errors import ConfigurationError, Conflict, InvalidInput, NotFound, OutboxError
from outbox.manage import Admin
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.views import EndpointInfo
from outbox.ops.declaration import (
    AnyEndpoint,
    CeleryTable,
    EndpointTable,
    ExchangeTable,
    File,
    Place,
    Source,
    WebhookTable,
)
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.atomic import AtomicStore

Action = Literal["create", "update", "unchanged", "delete", "undeclared"]
# The source, the key, and one of an endpoint and an exchange.
Route = tuple[str, str, str | None, str | None]

_LIMITS = ("max_concurrency", "rate_limit", "block_on_failure")


@dataclass(frozen=True, slots=True)
class Change:
    action: Action
    kind: Literal["exchange", "endpoint", "binding"]
    name: str
    fields: tuple[str, ...] = ()  # that an update changes. Never their values: some are secret.


def apply_declaration(
    store: Store,
    settings: Settings,
    tenant: str,
    file: File,
    source: Source,
    *,
    prune: bool,
    dry_run: bool,
    advance: Callable[[int], object],
) -> list[Change]:
    """A dry run does all the same, and then aborts: it fails wherever the real one would."""
    if store.schema.is_standalone():
        raise ConfigurationError(
            "apply needs a transaction, and this mongod is standalone: see `outbox doctor`"
        )
    inner = AtomicStore(store, settings)
    admin = Admin.from_store(inner, settings, tenant=tenant)

    def work() -> list[Change]:
        changes = []
        for change in _Applier(admin, inner, settings, file, source).changes(prune):
            changes.append(change)
            advance(1)
        return changes

    return inner.atomically(work, commit=not dry_run)


@dataclass(frozen=True)
class _Applier:
    admin: Admin
    store: Store
    settings: Settings
    file: File
    source: Source

    def changes(self, prune: bool) -> Iterator[Change]:
        for name, exchange in self.file.exchanges.items():
            with self._at("exchanges", name):
                yield Change(self._exchange(name, exchange), "exchange", name)
        for name, endpoint in self.file.endpoints.items():
            with self._at("endpoints", name):
                yield self._endpoint(name, endpoint)
        yield from self._bindings(prune)

    @contextmanager
    def _at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except OutboxError as error:
            kind = InvalidInput if isinstance(error, NotFound) else type(error)
            raise kind(f"{self.source.locate(place)}: {error}. Nothing was changed") from None

    def _exchange(self, name: str, wanted: ExchangeTable) -> Action:
        try:
            stored = self.admin.exchanges.get(name)
        except NotFound:
            self.admin.exchanges.add(name, wanted.type)
            return "create"
        if stored.type != wanted.type:
            raise Conflict(f"it is a {stored.type} exchange: delete it first, or use another name")
        return "unchanged"

    def _endpoint(self, name: str, wanted: AnyEndpoint) -> Change:
        endpoints = self.admin.endpoints
        limits = wanted.model_dump(include=set(_LIMITS))
        try:
            stored = endpoints.get(name)
        except NotFound:
            add: Any = getattr(endpoints, f"add_{wanted.kind}".removesuffix("_webhook"))
            add(name, **_target_fields(wanted), **limits)
            return Change("create", "endpoint", name)
        if stored.kind != wanted.kind:
            raise Conflict(f"it is of kind {stored.kind}: delete it first, or use another name")
        updates = {field: new for field, new in limits.items() if new != getattr(stored, field)}
        updates |= self._target_updates(stored, wanted)
        changed = tuple(updates)
        if secret := updates.pop("secret", None):
            endpoints.rotate_secret(name, secret=secret)
        if updates:
            endpoints.update(name, **updates)
        return Change("update" if changed else "unchanged", "endpoint", name, changed)

    def _target_updates(self, stored: EndpointInfo, wanted: AnyEndpoint) -> dict[str, Any]:
        """Compares what is sealed, since what is shown hides a changed password."""
        endpoint = self.store.endpoints.load([stored.id])[stored.id]
        old = targets.open_target(endpoint, SecretBox.from_settings(self.settings))
        fields = _target_fields(wanted)
        if not isinstance(wanted, WebhookTable):
            build = (
                targets.celery_target if isinstance(wanted, CeleryTable) else targets.kombu_target
            )
            new = build(**fields)
            if _without_broker(new) != _without_broker(old):
                raise Conflict("only its broker_url and limits can change: delete it first")
            same = new.secret["broker"] == old.secret["broker"]
            return {} if same else {"url": wanted.broker_url}
        new = targets.webhook_target(**fields, allow_networks=self.settings.allow_networks)
        updates = {
            field: new.secret[field]
            for field in ("url", "headers", "method")
            if new.secret[field] != old.secret[field]
        }
        if wanted.secret is None and wanted.signing not in (None, old.shown["signing"]):
            raise Conflict(f"it signs with {old.shown['signing']}: to change that, give a secret")
        if wanted.secret and new.secret["keys"][0]["key"] != old.secret["keys"][0]["key"]:
            updates["secret"] = wanted.secret
        return updates

    def _bindings(self, prune: bool) -> Iterator[Change]:
        file, bindings = self.file, self.admin.bindings
        wanted: dict[Route, Place] = {
            (endpoint.source, key, name, None): ("endpoints", name, "keys")
            for name, endpoint in file.endpoints.items()
            for key in endpoint.keys
        }
        for number, one in enumerate(file.bindings):
            wanted[one.source, one.key, one.endpoint, one.exchange] = ("bindings", number)
        stored = dict.fromkeys(self._stored_routes())
        for route in stored:
            source, key, endpoint, exchange = route
            if route not in wanted and (endpoint in file.endpoints or exchange in file.exchanges):
                if prune:
                    bindings.remove(source, key, endpoint=endpoint, exchange=exchange)
                yield _binding("delete" if prune else "undeclared", route)
        for route, place in wanted.items():
            source, key, endpoint, exchange = route
            if route not in stored:
                with self._at(*place):
                    bindings.add(source, key, endpoint=endpoint, exchange=exchange)
            yield _binding("unchanged" if route in stored else "create", route)

    def _stored_routes(self) -> Iterator[Route]:
        cursor = None
        while True:
            page = self.admin.bindings.list(cursor=cursor, limit=MAX_LIMIT)
            yield from ((one.source, one.key, one.endpoint, one.exchange) for one in page)
            if (cursor := page.next_cursor) is None:
                return


def _target_fields(table: AnyEndpoint) -> dict[str, Any]:
    return table.model_dump(exclude={"kind", *EndpointTable.model_fields})


def _without_broker(target: targets.Target) -> dict[str, Any]:
    return target.shown | target.secret | {"broker": None}


def _binding(action: Action, route: Route) -> Change:
    source, key, endpoint, exchange = route
    return Change(action, "binding", f"{source} -> {endpoint or f'exchange {exchange}'} ({key})")
