"""Who acts, for which tenant, on which database."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from outbox.errors import Forbidden, InvalidInput, NotFound
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.names import EVERY_TENANT, check_name
from outbox.publishing import Outbox
from outbox.security import SecretBox
from outbox.settings import Settings
from outbox.store import Store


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
    def outbox(self) -> Outbox:
        collections = self.store.collections
        limit = self.settings.max_payload
        return Outbox(collections.db, collection_prefix=collections.prefix, max_payload=limit)


@dataclass(frozen=True, slots=True)
class Scope:
    connection: Connection
    tenant: str
    restricted: bool

    @property
    def store(self) -> Store:
        """The first use checks the format and creates missing indexes."""
        self.connection.prepare()
        return self.connection.store

    def now(self) -> datetime:
        now = self.store.clock.now()
        return now.replace(microsecond=now.microsecond // 1000 * 1000)

    def one_tenant(self, action: str) -> str:
        if self.tenant == EVERY_TENANT:
            raise InvalidInput(f"name one tenant to {action}: '*' stands for every tenant")
        return self.tenant

    def require_administrator(self, action: str) -> None:
        if self.restricted:
            raise Forbidden(f"only the administrator may {action}")

    def routes_changed(self) -> None:
        self.store.routes.changed(self.tenant)

    def endpoint(self, name: str, *, or_shared: bool = False) -> Endpoint:
        """`or_shared` lets the administrator name a handler for every tenant, too."""
        found = self.store.endpoint_catalog.find(self.tenant, check_name("the endpoint", name))
        if found is None and or_shared and not self.restricted:
            found = self.store.endpoint_catalog.find(EVERY_TENANT, name)
        if found is None:
            raise self.missing("endpoint", name)
        return found

    def own_endpoint(self, name: str, action: str) -> Endpoint:
        endpoint = self.endpoint(name)
        self.require_control(endpoint, action)
        return endpoint

    def controls(self, endpoint: Endpoint | None) -> bool:
        """A tenant controls only webhooks. A deleted endpoint may have been a handler."""
        return not self.restricted or (endpoint is not None and endpoint.kind is Kind.WEBHOOK)

    def require_control(self, endpoint: Endpoint | None, action: str) -> None:
        if not self.controls(endpoint):
            raise Forbidden(f"only the administrator may {action} an endpoint of the deployment")

    def missing(self, what: str, name: str) -> NotFound:
        return NotFound(f"there is no {what} {name!r:.300} in tenant {self.tenant!r}")


def check_room(what: str, total: int, limit: int) -> None:
    if total > limit:
        raise InvalidInput(f"a tenant has a limit of {limit:,} {what}: delete some first")
