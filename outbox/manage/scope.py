"""Who acts, for which tenant, on which database, and the checks that follow from that."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import TypeVar

from outbox.endpoints.kinds import Target, open_target
from outbox.errors import Conflict, Forbidden, InvalidInput, NotFound, NotMigrated, OutboxError
from outbox.manage.paging import MAX_LIMIT, from_cursor, to_cursor
from outbox.manage.rights import Permission, Rights
from outbox.manage.views import Page
from outbox.model.customers import is_customer
from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint, Kind
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT, Status, check_name
from outbox.model.numbers import whole_number
from outbox.model.tasks import TASKS_TENANT
from outbox.publishing.writer import Writer
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.catalog.audit_log import AuditRow
from outbox.store.deliveries.browse import DeliveryFilter, EndpointChoice
from outbox.store.paging import Position

T = TypeVar("T")
Details = dict[str, object]

# The administrator may do no more than this to the endpoint that hands over enqueued tasks.
_ALLOWED_ON_TASKS = ("pause", "resume")


class Connection:
    """The connection to one database, which every scope shares."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.settings = settings
        self._prepared = False

    def prepare(self) -> None:
        # No lock: preparing twice is safe, and callers must not queue up while MongoDB is away.
        if not self._prepared:
            self.store.prepare()
            self._prepared = True

    @cached_property
    def box(self) -> SecretBox:
        return SecretBox.from_settings(self.settings)

    @cached_property
    def cursor_box(self) -> SecretBox:
        """A process that has neither secret serves nobody but the administrator."""
        key = self.settings.secret_key or self.settings.api_token
        return SecretBox(key.get_secret_value() if key else "no secret")

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.store.collections.db, self.store.collections.prefix)


@dataclass(frozen=True, slots=True)
class Scope:
    connection: Connection
    tenant: str
    rights: Rights

    @property
    def restricted(self) -> bool:
        return self.rights.restricted

    @property
    def is_customer(self) -> bool:
        return is_customer(self.tenant, self.restricted)

    @property
    def settings(self) -> Settings:
        return self.connection.settings

    @property
    def box(self) -> SecretBox:
        return self.connection.box

    @property
    def store(self) -> Store:
        """The first use checks the format and creates missing indexes."""
        self.connection.prepare()
        return self.connection.store

    @property
    def publishing_store(self) -> Store:
        """Publishing and checking a token need no migration, so they go on during an upgrade."""
        with suppress(NotMigrated):
            self.connection.prepare()
        return self.connection.store

    def now(self) -> datetime:
        now = self.connection.store.clock.now()
        return now.replace(microsecond=now.microsecond // 1000 * 1000)

    def open(self, endpoint: Endpoint) -> Target:
        """Return its target with the secrets decrypted."""
        return open_target(endpoint, self.box)

    @contextmanager
    def changing_routes(self) -> Iterator[None]:
        """Tell the pollers to read the tenant's routes and filters anew, however the block ends.

        So if a call dies before it has told them, its repeat does, even if that is refused.
        """
        try:
            yield
        finally:
            self.store.routes.changed(self.tenant)

    def record(self, action: str, subject: str = "", /, **details: object) -> None:
        """Add an entry to the audit log, before a secret is read or a long job begins.

        Give it names and counts, never a value or a URL.
        """
        with self.audited(action, subject, **details):
            return

    def record_during_erasure(self, action: str, /, **details: object) -> None:
        """Add an entry that an erasure does not refuse. It may outlive it, so it names nothing."""
        self.store.audit_log.insert(self._entry(action, "", details))

    @contextmanager
    def audited(self, action: str, subject: str = "", /, **details: object) -> Iterator[Details]:
        """Record the change that the block makes. The block may add to the details that it gets.

        The entry is written first and confirmed afterwards, so a crash leaves no change without
        one. A refusal takes the entry back: the block must raise it before it changes anything.
        """
        log, entry = self.store.audit_log, self._entry(action, subject, details)
        entry["unconfirmed"] = True
        entry_id = log.insert(entry)
        try:
            # An erasure that begins after this check waits until the entry is confirmed.
            self.refuse_if_erased()
            yield entry["details"]
        except OutboxError:
            log.withdraw(entry_id)
            raise
        log.confirm(entry_id, entry["details"])

    def refuse_if_erased(self) -> None:
        """A request may have been on its way for as long as the whole erasure took."""
        arrived_at, now = self.rights.arrived_at, self.now()
        waited = timedelta(seconds=0 if arrived_at is None else time.monotonic() - arrived_at)
        if self.connection.store.tenants.erased_since([self.tenant], now - waited):
            raise Conflict(
                f"the tenant {self.tenant!r} is being erased, or was during this request: "
                "nothing was stored"
            )

    def _entry(self, action: str, subject: str, details: Details) -> AuditRow:
        now, kept = self.now(), timedelta(seconds=self.settings.audit_retention)
        entry = AuditRow(
            at=now,
            tenant=self.tenant,
            actor=self.rights.actor,
            interface=self.rights.interface,
            action=action,
            subject=subject,
            details={name: value for name, value in details.items() if value is not None},
            expiresAt=now + kept,
        )
        if self.rights.token and self.rights.token.name:
            entry["actorName"] = self.rights.token.name
        return entry

    def for_tenant(self, tenant: str) -> "Scope":
        if tenant != self.tenant and not self.rights.may_choose_tenant:
            raise Forbidden(f"this token is for tenant {self.tenant!r} alone")
        return Scope(self.connection, check_tenant(tenant), self.rights)

    # What the caller may do.

    def one_tenant(self, action: str) -> str:
        """Return the tenant in which something is about to be created."""
        if self.tenant == EVERY_TENANT:
            raise InvalidInput(f"name one tenant to {action}: '*' stands for every tenant")
        self.refuse_tasks(action)
        return self.tenant

    def refuse_tasks(self, action: str) -> None:
        if self.tenant == TASKS_TENANT:
            raise Forbidden(
                f"the tenant {TASKS_TENANT!r} is reserved for `enqueue`: nobody may {action} there"
            )

    def require(self, permission: Permission, *, not_for_portal: str = "") -> None:
        """`not_for_portal` names an action that a portal may not take, whatever its permissions."""
        if not_for_portal:
            self.refuse_portal(not_for_portal)
        if self.rights.may(permission):
            return
        if self.rights.portal:
            raise Forbidden("this link is read-only, so it cannot change anything")
        raise Forbidden(f"this token lacks the scope {permission!r}: ask for one that has it")

    def require_administrator(self, action: str) -> None:
        if self.restricted:
            raise Forbidden(f"only the administrator may {action}")

    def with_reserve(self, limit: int) -> int:
        """The administrator may have twice as many, so that a tenant's token cannot use all up."""
        return limit if self.restricted else 2 * limit

    def refuse_portal(self, action: str) -> None:
        if self.rights.portal:
            raise Forbidden(f"a portal's token cannot {action}")

    # Which endpoints the caller sees and controls.

    def endpoint(self, name: str, *, or_shared: bool = False) -> Endpoint:
        """`or_shared` lets the administrator name an endpoint for every tenant, too.

        In the default tenant, the administrator can always name a handler for every tenant.
        """
        self.require("read")
        endpoints = self.store.endpoints
        find = endpoints.find_in_portal if self.rights.portal else endpoints.find
        found = find(self.tenant, check_name("the endpoint", name))
        if found is None and not self.restricted:
            shared = endpoints.find(EVERY_TENANT, name)
            is_handler = shared is not None and shared.kind == Kind.HANDLER
            if or_shared or (is_handler and self.tenant == DEFAULT_TENANT):
                found = shared
        if found is None or not self.sees(found):
            raise self.missing("endpoint", name)
        return found

    def own_endpoint(self, name: str, action: str) -> Endpoint:
        self.require("manage")
        endpoint = self.endpoint(name)
        self.require_control(endpoint, action)
        if action not in _ALLOWED_ON_TASKS:
            self.refuse_tasks(f"{action} an endpoint")
            if endpoint.kind is Kind.TASK:
                raise Forbidden(
                    f"the endpoint is reserved for an enqueued task: nobody may {action} it"
                )
        return endpoint

    def name_of(self, endpoint: Endpoint) -> str:
        """A portal has names of its own, so that none of them clashes with a hidden endpoint's."""
        return endpoint.portal_name if self.rights.portal else endpoint.name

    def sees(self, endpoint: Endpoint) -> bool:
        if self.rights.portal:
            return self.controls(endpoint)
        return not self.restricted or endpoint.tenant != EVERY_TENANT

    def controls(self, endpoint: Endpoint | None) -> bool:
        """A tenant controls its webhooks and pull endpoints. A deleted one is not known."""
        return not self.restricted or (
            endpoint is not None
            and endpoint.kind in CUSTOMER_KINDS
            and endpoint.tenant != EVERY_TENANT
            and (endpoint.portal or not self.rights.portal)
        )

    def require_control(self, endpoint: Endpoint | None, action: str) -> None:
        if not self.controls(endpoint):
            raise Forbidden(f"only the administrator may {action} an endpoint of the deployment")

    def controlled_ids(self) -> frozenset[str]:
        """Return the ids of the endpoints that this token controls."""
        return self.store.endpoints.ids_of_customer(self.tenant, portal=self.rights.portal)

    def visible_deliveries(self) -> EndpointChoice:
        """Return the endpoints whose deliveries the caller sees."""
        if self.rights.portal:
            return EndpointChoice(only=self.controlled_ids())
        if self.restricted:
            return EndpointChoice(hidden=self.store.tenants.hidden_endpoint_ids())
        return EndpointChoice()

    def delivery_filter(self, status: Status | None = None) -> DeliveryFilter:
        return DeliveryFilter(self.tenant, status, visible=self.visible_deliveries())

    def missing(self, what: str, name: str) -> NotFound:
        where = "" if self.rights.portal else f" in tenant {self.tenant!r}"
        return NotFound(f"there is no {what} {name!r:.300}{where}")


class Section:
    """A group of `Admin`'s calls, such as `admin.endpoints`."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def _store(self) -> Store:
        return self._scope.store

    def _position(self, cursor: str | None, limit: int) -> Position | None:
        """Check a listing's `cursor` and `limit`, and return where the last page stopped."""
        whole_number("limit", limit, 1, MAX_LIMIT)
        return from_cursor(cursor, self._scope.connection.cursor_box) if cursor else None

    def _page(self, items: Iterable[T], position: Position | None) -> Page[T]:
        cursor = to_cursor(position, self._scope.connection.cursor_box) if position else None
        return Page(tuple(items), cursor)


def check_tenant(tenant: str) -> str:
    return tenant if tenant == EVERY_TENANT else check_name("the tenant", tenant)


def check_room(what: str, total: int, limit: int) -> None:
    if total > limit:
        raise InvalidInput(f"a tenant has a limit of {limit:,} {what}: delete some first")
