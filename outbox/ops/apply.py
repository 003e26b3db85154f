"""Makes a tenant's exchanges, endpoints and bindings what a file declares, in one transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from outbox.endpoints.kinds import Target, open_target, spec_of
from outbox.endpoints.options import InvalidOption
from outbox.endpoints.webhook.spec import verification_key
from outbox.errors import ConfigurationError, Conflict, InvalidInput, NotFound, OutboxError
from outbox.manage import Admin
from outbox.manage.paging import every_item
from outbox.model.endpoint import Endpoint, Kind
from outbox.ops.declaration import (
    Declaration,
    EndpointTable,
    EventTypeTable,
    ExchangeTable,
    Place,
    SourceTable,
    TomlFile,
)
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.atomic import AtomicStore
from outbox.store.catalog.sources import keys_of

Action = Literal["create", "update", "unchanged", "delete", "undeclared"]
# The source, the key, and one of an endpoint and an exchange.
Route = tuple[str, str, str | None, str | None]


@dataclass(frozen=True, slots=True)
class Change:
    action: Action
    kind: Literal["exchange", "endpoint", "binding", "event type", "source"]
    name: str
    fields: tuple[str, ...] = ()  # An update names what it changes, since values may be secret.


def apply_declaration(
    store: Store,
    settings: Settings,
    tenant: str,
    declared: Declaration,
    file: TomlFile,
    *,
    prune: bool,
    dry_run: bool,
    progress: Callable[[int], object],
) -> list[Change]:
    """A dry run does all the same, and then aborts: it fails wherever the real one would."""
    if store.schema.is_standalone():
        raise ConfigurationError(
            "apply needs a transaction, and this mongod is standalone: see `outbox doctor`"
        )
    inner = AtomicStore(store, settings)
    admin = Admin.from_store(inner, settings, tenant=tenant, interface="cli")

    def work() -> list[Change]:
        changes = []
        for change in _Applier(admin, inner, settings, declared, file).changes(prune):
            changes.append(change)
            progress(len(changes))
        return changes

    return inner.atomically(work, commit=not dry_run)


@dataclass(frozen=True)
class _Applier:
    admin: Admin
    store: Store
    settings: Settings
    declared: Declaration
    file: TomlFile

    def changes(self, prune: bool) -> Iterator[Change]:
        for name, exchange in self.declared.exchanges.items():
            with self._at("exchanges", name):
                yield Change(self._exchange(name, exchange), "exchange", name)
        for name, endpoint in self.declared.endpoints.items():
            with self._at("endpoints", name):
                yield self._endpoint(name, endpoint)
        yield from self._bindings(prune)
        for name, table in self.declared.sources.items():
            with self._at("sources", name):
                yield self._source(name, table)
        for number, event_type in enumerate(self.declared.event_types):
            with self._at("event_types", number):
                yield Change(self._event_type(event_type), "event type", event_type.key)

    @contextmanager
    def _at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except OutboxError as error:
            kind = InvalidInput if isinstance(error, NotFound) else type(error)
            if isinstance(error, InvalidOption) and error.field != "name":
                place = (*place, *error.field.split("."))
            raise kind(f"{self.file.locate(place)}: {error}. Nothing was changed") from None

    def _exchange(self, name: str, wanted: ExchangeTable) -> Action:
        try:
            stored = self.admin.exchanges.get(name)
        except NotFound:
            self.admin.exchanges.add(name, wanted.type)
            return "create"
        if stored.type != wanted.type:
            raise Conflict(f"it is a {stored.type} exchange: delete it first, or use another name")
        return "unchanged"

    def _event_type(self, wanted: EventTypeTable) -> Action:
        catalogue, before = self.admin.event_types, None
        with suppress(NotFound):
            before = catalogue.get(wanted.key)
        after = catalogue.put(wanted.key, wanted.description, wanted.example, wanted.schema_)
        return "create" if before is None else "unchanged" if before == after else "update"

    def _source(self, name: str, wanted: SourceTable) -> Change:
        sources, fields = self.admin.sources, wanted.model_dump(exclude={"secret"})
        if (row := self.store.sources.find(f"{self.admin.tenant}:{name}")) is None:
            sources.add(name, secret=wanted.secret, **fields)
            return Change("create", "source", name)
        stored = sources.get(name)
        changed = [
            field for field, value in fields.items() if value != (getattr(stored, field) or "")
        ]
        if changed:
            sources.update(name, **fields)
        if keys_of(row, SecretBox.from_settings(self.settings))[0]["key"] != wanted.secret:
            sources.rotate_secret(name, wanted.secret)
            changed.append("secret")
        return Change("update" if changed else "unchanged", "source", name, tuple(changed))

    def _endpoint(self, name: str, wanted: EndpointTable) -> Change:
        endpoints = self.admin.endpoints
        fields = wanted.model_dump(exclude=set(EndpointTable.model_fields))
        options = {one.name: fields.pop(one.name) for one in spec_of(wanted.kind).options}
        try:
            stored = endpoints.get(name)
        except NotFound:
            endpoints.add_kind(wanted.kind, name, **fields, **options)
            return Change("create", "endpoint", name)
        if stored.kind != wanted.kind:
            raise Conflict(f"it is of kind {stored.kind}: delete it first, or use another name")
        endpoint = self.store.endpoints.load([stored.id])[stored.id]
        # What is sealed is compared, since what is shown hides a changed password.
        target = open_target(endpoint, SecretBox.from_settings(self.settings))
        updates = {}
        for one in spec_of(wanted.kind).options:
            old = target.options.get(one.stored_name) if one.parts else one.value_in(endpoint)
            # As stored, since to Python a filter's 1 equals true.
            differs = one.stored(new := one.checked(options[one.name])) != one.stored(old)
            if differs or (one.name in endpoint.portal_options and new != one.default):
                updates[one.name] = new
        updates |= self._target_updates(endpoint, target, fields)
        changed = tuple(updates)
        if secret := updates.pop("secret", None):
            endpoints.rotate_secret(name, secret=secret)
        if updates:
            endpoints.update(name, **updates)
        return Change("update" if changed else "unchanged", "endpoint", name, changed)

    def _target_updates(
        self, endpoint: Endpoint, old: Target, fields: dict[str, Any]
    ) -> dict[str, Any]:
        spec = spec_of(endpoint.kind)
        assert spec.build
        new = spec.build(self.settings, **fields)
        before, after, updates = spec.values(old), spec.values(new), {}
        for one in spec.fields:
            if one.name == "signing" or before.get(one.name) == after.get(one.name):
                continue
            if not one.changeable:
                raise Conflict(f"its {one.name} cannot change: delete it first")
            # To `update`, None means that a field stays, and empty text that it goes.
            updates["url" if one is spec.fields[0] else one.name] = after.get(one.name, "")
        if endpoint.kind is not Kind.WEBHOOK:
            return updates
        if fields["secret"] is None and fields["signing"] not in (None, old.shown["signing"]):
            raise Conflict(f"it signs with {old.shown['signing']}: to change that, give a secret")
        if fields["secret"] and verification_key(new) != verification_key(old):
            updates["secret"] = fields["secret"]
        return updates

    def _bindings(self, prune: bool) -> Iterator[Change]:
        declared, bindings = self.declared, self.admin.bindings
        wanted: dict[Route, Place] = {
            (endpoint.source, key, name, None): ("endpoints", name, "keys")
            for name, endpoint in declared.endpoints.items()
            for key in endpoint.keys
        }
        for number, one in enumerate(declared.bindings):
            wanted[one.source, one.key, one.endpoint, one.exchange] = ("bindings", number)
        stored = {
            (one.source, one.key, one.endpoint, one.exchange): one
            for one in every_item(bindings.list)
            if one.tenant == self.admin.tenant  # The tenant "*" lists those of all.
        }
        for route in stored:
            source, key, endpoint, exchange = route
            is_ours = endpoint in declared.endpoints or exchange in declared.exchanges
            if is_ours and route not in wanted:
                if prune:
                    bindings.remove(source, key, endpoint=endpoint, exchange=exchange)
                yield _binding("delete" if prune else "undeclared", route)
        for route, place in wanted.items():
            source, key, endpoint, exchange = route
            # A token's binding between exchanges does not feed the deployment's own endpoints.
            is_there = route in stored and not (exchange and stored[route].by_tenant)
            if not is_there:
                with self._at(*place):
                    bindings.add(source, key, endpoint=endpoint, exchange=exchange)
            yield _binding("unchanged" if is_there else "create", route)


def _binding(action: Action, route: Route) -> Change:
    source, key, endpoint, exchange = route
    return Change(action, "binding", f"{source} -> {endpoint or f'exchange {exchange}'} ({key})")
