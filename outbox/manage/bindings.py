"""Adding, removing and listing bindings: `admin.bindings`."""

from collections.abc import Sequence
from dataclasses import replace

from outbox.errors import InvalidInput, NotFound, OutboxError
from outbox.manage.exchanges import Exchanges
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.scope import Scope, Section, check_room
from outbox.manage.token_rules import (
    check_binding_count,
    check_subscriptions,
    check_unprotected,
    check_words,
)
from outbox.manage.views import BindingInfo, Page
from outbox.model.endpoint import Endpoint
from outbox.model.names import DEFAULT_EXCHANGE, SYSTEM_EXCHANGE, check_name
from outbox.model.topology import Binding, check_binding_key
from outbox.routing import check_binding_depth

MAX_BINDINGS = 100_000


class Bindings(Section):
    """A binding leads from the exchange `source` to either an `endpoint` or an `exchange`."""

    def add(
        self, source: str, key: str, *, endpoint: str | None = None, exchange: str | None = None
    ) -> BindingInfo:
        """Every event published after this returns is routed by it. Repeating it is harmless."""
        scope = self._scope
        scope.require("manage")
        if exchange == SYSTEM_EXCHANGE:
            raise InvalidInput(
                f"only the outbox publishes on {SYSTEM_EXCHANGE!r}: bind from it, not to it"
            )
        if exchange is not None:
            scope.one_tenant("bind two exchanges")
        binding, target = self._resolve(source, key, endpoint, exchange, "bind to")
        if target:
            check_subscriptions(scope, target, [key])
        ends = {"source": source, "endpoint": target and target.name, "exchange": exchange}
        with scope.audited("binding.created", key, **ends), scope.changing_routes():
            bind(scope, [binding])
        row = scope.store.bindings.find(scope.tenant, binding)  # It may have been there before.
        made_by = ("catalogued" in row, "byTenant" in row)
        return BindingInfo(scope.tenant, source, key, endpoint, exchange, *made_by)

    def remove(
        self, source: str, key: str, *, endpoint: str | None = None, exchange: str | None = None
    ) -> None:
        """Remove a binding. The deliveries that it has made go on."""
        scope = self._scope
        scope.require("manage")
        binding, target = self._resolve(source, key, endpoint, exchange, "unbind")
        if target:
            check_subscriptions(scope, target)
        else:
            check_unprotected(scope, binding, "remove this binding")
        ends = {"source": source, "endpoint": target and target.name, "exchange": exchange}
        with scope.audited("binding.deleted", key, **ends), scope.changing_routes():
            if not scope.store.bindings.remove(scope.tenant, binding):
                raise NotFound(
                    f"there is no binding from {source!r} to {endpoint or exchange!r} "
                    f"with the key {key!r}"
                )

    def list(
        self,
        *,
        source: str | None = None,
        endpoint: str | None = None,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[BindingInfo]:
        """List bindings by source and key."""
        scope = self._scope
        scope.require("read")
        after = self._position(cursor, limit)
        if source is not None:
            check_name("the exchange", source)
        # The query leaves out what the caller does not see, or a short page would tell of it.
        visible = scope.visible_deliveries().only
        wanted = visible if endpoint is None else [scope.endpoint(endpoint).id]
        hidden = scope.store.endpoints.ids_for_every_tenant() if scope.restricted else ()
        found = scope.store.bindings.page(scope.tenant, source, wanted, after, limit, hidden)
        ids = {row["endpoint"] for row in found.rows if row.get("endpoint")}
        loaded = scope.store.endpoints.load(ids, with_target=False)
        names = {id_: scope.name_of(one) for id_, one in loaded.items() if scope.sees(one)}
        bindings = (
            BindingInfo.of_row(
                row, endpoint=name, catalogued_only="catalogued" in row, by_tenant="byTenant" in row
            )
            for row in found.rows
            if (name := names.get(row.get("endpoint", ""))) or row.get("exchange")
        )
        return self._page(bindings, found.next)

    def _resolve(
        self, source: str, key: str, endpoint: str | None, exchange: str | None, action: str
    ) -> tuple[Binding, Endpoint | None]:
        check_name("the exchange", source)
        check_binding_key(key)
        if source != DEFAULT_EXCHANGE:
            self._scope.refuse_portal(f"use any exchange but {DEFAULT_EXCHANGE!r}")
        if endpoint is not None and exchange is None:
            target = self._scope.own_endpoint(endpoint, action)
            return Binding(source, key, endpoint=target.id), target
        if endpoint is None and exchange is not None:
            self._scope.refuse_portal(f"{action} an exchange")
            self._scope.refuse_tasks(f"{action} an exchange")
            return Binding(source, key, exchange=check_name("the exchange", exchange)), None
        raise InvalidInput("a binding leads to one destination: give either endpoint or exchange")


def bind(scope: Scope, bindings: Sequence[Binding]) -> None:
    """Store bindings that differ in their keys alone. Call it inside `Scope.changing_routes`."""
    store = scope.store
    if scope.rights.portal:
        catalogued = store.event_types.keys()
        bindings = [replace(binding, only=catalogued) for binding in bindings]
    _check_ends(scope, bindings[0])
    check_words(scope, [binding.key for binding in bindings])
    check_room("bindings", store.bindings.count(scope.tenant) + len(bindings), MAX_BINDINGS)
    new = store.bindings.add(scope.tenant, bindings, by_tenant=scope.restricted)
    try:
        # A deletion or another binding may have raced with the write.
        _check_ends(scope, bindings[0])
        if new and scope.restricted:
            check_binding_count(scope)
    except OutboxError:
        for binding in new:
            store.bindings.remove(scope.tenant, binding)
        raise


def _check_ends(scope: Scope, binding: Binding) -> None:
    exchanges = Exchanges(scope)
    exchanges.get(binding.source)
    if binding.exchange is not None:
        exchanges.get(binding.exchange)
        # A chain that a token made must not stand in the administrator's way.
        stored = scope.store.bindings.between_exchanges(scope.tenant)
        chains = [one for one, by_token in stored.items() if scope.restricted or not by_token]
        check_binding_depth(chains, binding)
    elif not scope.store.endpoints.load([str(binding.endpoint)], with_target=False):
        raise NotFound("the endpoint was deleted meanwhile")
