"""What the administrator does to a tenant as a whole: `admin.tenants`."""

from collections.abc import Iterator, Sequence

from outbox.endpoints.checks import MAX_TIMEOUT, MIN_TIMEOUT
from outbox.endpoints.options import camel
from outbox.errors import InvalidInput
from outbox.manage import erasure, export
from outbox.manage.lifecycle import MAX_ENDPOINTS
from outbox.manage.paging import DEFAULT_LIMIT, Progress
from outbox.manage.scope import Scope, Section
from outbox.manage.views import Erased, Page, TenantInfo, TenantLimits
from outbox.model.endpoint import MAX_CONCURRENCY, MAX_RATE_LIMIT, MIN_RATE_LIMIT
from outbox.model.fields import read_text
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.store.events.browse import EventFilter
from outbox.store.paging import bad_cursor

# The type, the lowest value and the highest value of each limit.
RANGES: dict[str, tuple[type, float, float]] = {
    "max_concurrency": (int, 1, MAX_CONCURRENCY),
    "publish_rate": (float, MIN_RATE_LIMIT, MAX_RATE_LIMIT),
    "max_endpoints": (int, 0, MAX_ENDPOINTS),
    "max_timeout": (float, MIN_TIMEOUT, MAX_TIMEOUT),
    "test_rate": (float, MIN_RATE_LIMIT, MAX_RATE_LIMIT),
}


class Tenants(Section):
    def list(
        self, *, prefix: str = "", cursor: str | None = None, limit: int = DEFAULT_LIMIT
    ) -> Page[TenantInfo]:
        """List the tenants that have an endpoint, by name."""
        scope = self._scope
        if not scope.rights.may_choose_tenant:
            scope.require_administrator("list tenants")
        after, *rest = self._position(cursor, limit) or [""]
        if rest or not isinstance(after, str):
            raise bad_cursor()
        names = scope.store.tenants.names(read_text("the prefix", prefix), after, limit + 1)
        more = [names[limit - 1]] if len(names) > limit else None
        return self._page(map(TenantInfo, names[:limit]), more)

    def limits(self, name: str) -> TenantLimits:
        """Return the limits in force: the tenant's own, else the defaults, which "*" names."""
        scope = self._scope.for_tenant(name)
        scope.require("read")
        return TenantLimits(name, *scope.store.tenants.limits(name))

    def own_limits(self, name: str) -> dict[str, float]:
        """Return what `set_limits` was last given, without the defaults."""
        scope = self._as_administrator(name, "read a tenant's own limits")
        return scope.store.tenants.own_limits(name)

    def is_known(self, name: str) -> bool:
        """A tenant needs no creating, so one that has nothing yet may be a mistyped name."""
        scope = self._scope.for_tenant(name)
        scope.require("read")
        store = scope.store
        return name in (DEFAULT_TENANT, EVERY_TENANT) or bool(
            store.tenants.names(name, "", 1) == [name]
            or store.tokens.page(name, None, 1).rows
            or store.tenants.own_limits(name)
            or store.event_browser.page(EventFilter(name), None, 1).rows
        )

    def set_limits(
        self,
        name: str,
        *,
        max_concurrency: int | None = None,
        publish_rate: float | None = None,
        max_endpoints: int | None = None,
        max_timeout: float | None = None,
        test_rate: float | None = None,
    ) -> TenantLimits:
        """Replace the limits on a tenant's tokens. For None the default applies, which "*" sets."""
        scope = self._as_administrator(name, "set a tenant's limits")
        values = (max_concurrency, publish_rate, max_endpoints, max_timeout, test_rate)
        limits = {
            camel(limit): _in_range(limit, value)
            for limit, value in zip(RANGES, values, strict=True)
            if value is not None
        }
        with scope.audited("tenant.limits_set", **limits):
            scope.store.tenants.set_limits(name, limits)
        return self.limits(name)

    def erase(self, name: str, *, progress: Progress[Erased] = None) -> Erased:
        """Remove all that the tenant has. After a crash, call it again: it goes on from there."""
        scope = self._as_administrator(name, "erase a tenant")
        scope.one_tenant("erase it")
        return erasure.erase_tenant(scope, progress)

    def being_erased(self) -> Sequence[str]:
        """Return the tenants whose erasure has begun and not finished."""
        self._scope.require_administrator("list erasures")
        return self._store.tenants.being_erased()

    def export(self, name: str) -> Iterator[export.Record]:
        """Stream the tenant's history as records with a `type` and `data`. It holds no secret."""
        scope = self._as_administrator(name, "export a tenant")
        scope.one_tenant("export it")
        scope.record("tenant.exported")
        return export.export(scope)

    def _as_administrator(self, name: str, action: str) -> Scope:
        self._scope.require_administrator(action)
        return self._scope.for_tenant(name)


def read_limit(name: str, text: str) -> float:
    try:
        value = RANGES[name][0](text)
    except ValueError:
        value = text
    return _in_range(name, value)


def _in_range(name: str, value: float) -> float:
    kind, low, high = RANGES[name]
    if type(value) not in (int, kind) or not low <= value <= high:
        number = "a number" if kind is float else "a whole number"
        raise InvalidInput(f"{name} must be {number} from {low:,} to {high:,}, not {value!r:.40}")
    return value
