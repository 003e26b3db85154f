"""The entry point of management, which holds one caller's rights."""

import time
from dataclasses import replace
from typing import Self

from outbox.manage.audit_log import AuditLog
from outbox.manage.bindings import Bindings
from outbox.manage.deliveries import Deliveries
from outbox.manage.endpoints import Endpoints
from outbox.manage.event_types import EventTypes
from outbox.manage.events import Events
from outbox.manage.exchanges import Exchanges
from outbox.manage.queues import Queues
from outbox.manage.rights import Interface, Permission, Rights
from outbox.manage.scope import Connection, Scope, check_tenant
from outbox.manage.sources import Sources
from outbox.manage.status import StatusReports
from outbox.manage.tasks import Tasks
from outbox.manage.tenants import Tenants
from outbox.manage.tokens import Tokens
from outbox.manage.views import TokenInfo
from outbox.model.names import DEFAULT_TENANT
from outbox.settings import Settings, load_settings
from outbox.store import Store


class Admin:
    """Manages one tenant. Threads may share it. Get one from `connect`.

    The tenant "*" is every tenant: listings and look-ups by id span them all, and an endpoint's
    name means an endpoint that serves every tenant.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.endpoints = Endpoints(scope)
        self.sources = Sources(scope)
        self.exchanges = Exchanges(scope)
        self.bindings = Bindings(scope)
        self.queues = Queues(scope)
        self.events = Events(scope)
        self.deliveries = Deliveries(scope)
        self.tasks = Tasks(scope)
        self.status = StatusReports(scope)
        self.tokens = Tokens(scope)
        self.tenants = Tenants(scope)
        self.event_types = EventTypes(scope)
        self.audit_log = AuditLog(scope)

    @classmethod
    def connect(cls, settings: Settings | None = None, *, tenant: str = DEFAULT_TENANT) -> Self:
        """The first call that needs MongoDB connects, and creates any missing index."""
        settings = settings or load_settings()
        return cls.from_store(Store.connect(settings), settings, tenant=tenant)

    @classmethod
    def from_store(
        cls,
        store: Store,
        settings: Settings,
        *,
        tenant: str = DEFAULT_TENANT,
        interface: Interface = "python",
    ) -> Self:
        rights = Rights.of_administrator(interface)
        return cls(Scope(Connection(store, settings), check_tenant(tenant), rights))

    @property
    def tenant(self) -> str:
        return self._scope.tenant

    @property
    def is_restricted(self) -> bool:
        return self._scope.restricted

    @property
    def arrived_at(self) -> float | None:
        return self._scope.rights.arrived_at

    @property
    def is_portal(self) -> bool:
        return self._scope.rights.portal

    @property
    def may_choose_tenant(self) -> bool:
        return self._scope.rights.may_choose_tenant

    def may(self, permission: Permission) -> bool:
        return self._scope.rights.may(permission)

    def for_tenant(self, tenant: str) -> Self:
        """Return an `Admin` with the same rights and connection for another tenant."""
        return type(self)(self._scope.for_tenant(tenant))

    def restricted(self) -> Self:
        """Return an `Admin` that has only the rights of this tenant's token."""
        scope = self._scope
        scope.one_tenant("restrict access to it")
        return type(self)(replace(scope, rights=replace(scope.rights, restricted=True)))

    def acting_for(self, token: TokenInfo | None, interface: Interface) -> Self:
        """Return the `Admin` of a caller with a verified token, or of the administrator."""
        scope = self._scope
        scope.require_administrator("act for another caller")
        rights = Rights.of_token(token, interface) if token else Rights.of_administrator(interface)
        rights = replace(rights, arrived_at=time.monotonic())
        return type(self)(Scope(scope.connection, token.tenant if token else scope.tenant, rights))

    def close(self) -> None:
        """Close the connection, also for each `Admin` that was derived from this one."""
        self._scope.connection.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
