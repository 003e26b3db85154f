"""The entry point of management, which holds one caller's rights."""

from typing import Self

from outbox.errors import Forbidden
from outbox.manage.bindings import Bindings
from outbox.manage.deliveries import Deliveries
from outbox.manage.endpoints import Endpoints
from outbox.manage.events import Events
from outbox.manage.exchanges import Exchanges
from outbox.manage.queues import Queues
from outbox.manage.scope import Connection, Scope
from outbox.manage.status import StatusReports
from outbox.manage.tokens import Tokens
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT, check_name
from outbox.settings import Settings, load_settings
from outbox.store import Store


class Admin:
    """Manages one tenant. Threads may share it. Get one from `connect`.

    The tenant "*" is every tenant: listings and look-ups by id span them all, and an endpoint's
    name means a handler that was declared with `tenant="*"`.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.endpoints = Endpoints(scope)
        self.exchanges = Exchanges(scope)
        self.bindings = Bindings(scope)
        self.queues = Queues(scope)
        self.events = Events(scope)
        self.deliveries = Deliveries(scope)
        self.tokens = Tokens(scope)
        self.status = StatusReports(scope)

    @classmethod
    def connect(cls, settings: Settings | None = None, *, tenant: str = DEFAULT_TENANT) -> Self:
        """The first call that needs MongoDB connects, and creates any missing index."""
        settings = settings or load_settings()
        return cls.from_store(Store.connect(settings), settings, tenant=tenant)

    @classmethod
    def from_store(cls, store: Store, settings: Settings, *, tenant: str = DEFAULT_TENANT) -> Self:
        return cls(Scope(Connection(store, settings), _check_tenant(tenant), restricted=False))

    @property
    def tenant(self) -> str:
        return self._scope.tenant

    @property
    def is_restricted(self) -> bool:
        return self._scope.restricted

    def for_tenant(self, tenant: str) -> Self:
        """Return an `Admin` with the same rights and connection for another tenant."""
        if self.is_restricted and tenant != self.tenant:
            raise Forbidden(f"this token is for tenant {self.tenant!r} alone")
        return type(self)(Scope(self._scope.connection, _check_tenant(tenant), self.is_restricted))

    def restricted(self) -> Self:
        """Return an `Admin` that has only the rights of this tenant's token."""
        tenant = self._scope.one_tenant("restrict access to it")
        return type(self)(Scope(self._scope.connection, tenant, restricted=True))

    def close(self) -> None:
        """Close the connection, also for each `Admin` that was derived from this one."""
        self._scope.connection.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_tenant(tenant: str) -> str:
    return tenant if tenant == EVERY_TENANT else check_name("the tenant", tenant)
