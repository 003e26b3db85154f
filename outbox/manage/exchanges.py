"""Adding, deleting and listing exchanges: `admin.exchanges`."""

from outbox.errors import Conflict, InvalidInput
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.scope import Section, check_room
from outbox.manage.token_rules import check_unprotected
from outbox.manage.views import ExchangeInfo, Page
from outbox.model.names import DEFAULT_EXCHANGE, EVERY_TENANT, check_name
from outbox.model.tasks import TASKS_EXCHANGE
from outbox.model.topology import BUILT_IN_EXCHANGES, ExchangeType

MAX_EXCHANGES = 1000


class Exchanges(Section):
    def add(self, name: str, type: str = "topic") -> ExchangeInfo:
        """`type` is direct, topic or fanout. Raises Conflict if the name is taken."""
        scope = self._scope
        self._check_change(name, "add an exchange")
        tenant = scope.one_tenant("add an exchange")
        if type not in tuple(ExchangeType):
            raise InvalidInput(f"exchange type {type!r:.40} is not one of direct, topic and fanout")
        exchanges = scope.store.exchanges
        exists = name in BUILT_IN_EXCHANGES or exchanges.types(tenant, [name])
        if not exists:
            check_room("exchanges", exchanges.count(tenant) + 1, scope.with_reserve(MAX_EXCHANGES))
            check_unprotected(scope, name, f"add the exchange {name!r}")
        with scope.audited("exchange.created", name, type=type), scope.changing_routes():
            if exists or not exchanges.insert(tenant, name, ExchangeType(type)):
                raise Conflict(
                    f"the exchange {name!r} exists already: use it, or choose another name"
                )
        return ExchangeInfo(tenant, name, ExchangeType(type), built_in=False)

    def get(self, name: str) -> ExchangeInfo:
        tenant = self._scope.tenant
        self._scope.require("read")
        if name != DEFAULT_EXCHANGE:
            self._scope.refuse_portal("read exchanges")
        _refuse_reserved(name)
        if kind := BUILT_IN_EXCHANGES.get(check_name("the exchange", name)):
            return ExchangeInfo(tenant, name, kind, built_in=True)
        if kind := self._store.exchanges.types(tenant, [name]).get(name):
            return ExchangeInfo(tenant, name, kind, built_in=False)
        raise self._scope.missing("exchange", name)

    def list(self, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT) -> Page[ExchangeInfo]:
        """List exchanges by name. The first page also has the built-in ones, on top of `limit`."""
        self._scope.require("read", not_for_portal="list exchanges")
        after = self._position(cursor, limit)
        found = self._store.exchanges.page(self._scope.tenant, after, limit)
        built_in = [] if after else [self.get(name) for name in BUILT_IN_EXCHANGES]
        stored = [
            ExchangeInfo(row["tenant"], row["name"], ExchangeType(row["type"]), built_in=False)
            for row in found.rows
        ]
        return self._page(built_in + stored, found.next)

    def delete(self, name: str) -> None:
        """Delete an exchange with the bindings from it and to it."""
        scope = self._scope
        self._check_change(name, "delete an exchange")
        if name in BUILT_IN_EXCHANGES:
            raise Conflict(f"the exchange {name!r} is built in: remove its bindings instead")
        store = scope.store
        existed = scope.tenant != EVERY_TENANT and bool(store.exchanges.types(scope.tenant, [name]))
        if existed:
            check_unprotected(scope, name, f"delete the exchange {name!r}")
        with scope.audited("exchange.deleted", name), scope.changing_routes():
            if existed:
                store.bindings.remove_around_exchange(scope.tenant, name)
                existed = store.exchanges.delete(scope.tenant, name)
                store.bindings.remove_around_exchange(scope.tenant, name)  # A bind may have raced.
            if not existed:
                raise scope.missing("exchange", name)

    def _check_change(self, name: str, action: str) -> None:
        self._scope.require("manage", not_for_portal=action)
        self._scope.refuse_tasks(action)
        _refuse_reserved(check_name("the exchange", name))


def _refuse_reserved(name: str) -> None:
    """Both ends of a new binding pass through here."""
    if name == TASKS_EXCHANGE:
        raise InvalidInput(f"the exchange {name!r} is reserved for `enqueue`: choose another")
