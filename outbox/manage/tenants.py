"""What the administrator does to a tenant as a whole: `admin.tenants`."""

from collections.abc import Iterator, Sequence

from outbox.errors import InvalidInput
from outbox.manage import erasure, export
from outbox.manage.paging import DEFAULT_LIMIT, page_of, read_cursor
from outbox.manage.scope import Scope
from outbox.manage.views import Erased, Page, TenantInfo, TenantLimits
from outbox.model.fields import read_text
from outbox.store.catalog.tenants import Limits
from outbox.store.paging import bad_cursor

MAX_CONCURRENCY = 10_000
MIN_PUBLISH_RATE = 0.001
MAX_PUBLISH_RATE = 100_000


class Tenants:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def list(
        self, *, prefix: str = "", cursor: str | None = None, limit: int = DEFAULT_LIMIT
    ) -> Page[TenantInfo]:
        """List the tenants that have an endpoint, by name."""
        scope = self._scope
        if not scope.rights.may_choose_tenant:
            scope.require_administrator("list tenants")
        after, *rest = read_cursor(cursor, limit) or [""]
        if rest or not isinstance(after, str):
            raise bad_cursor()
        names = scope.store.tenants.names(read_text("the prefix", prefix), after, limit + 1)
        more = [names[limit - 1]] if len(names) > limit else None
        return page_of(map(TenantInfo, names[:limit]), more)

    def limits(self, name: str) -> TenantLimits:
        """Return the limits in force: the tenant's own, else the defaults, which "*" names."""
        scope = self._scope.for_tenant(name)
        scope.require("read")
        return TenantLimits(name, *scope.store.tenants.limits(name))

    def set_limits(
        self, name: str, *, max_concurrency: int | None = None, publish_rate: float | None = None
    ) -> TenantLimits:
        """Replace the limits on a tenant's tokens. For None the default applies, which "*" sets."""
        scope = self._as_administrator(name, "set a tenant's limits")
        _check_range("max_concurrency", max_concurrency, (int,), 1, MAX_CONCURRENCY)
        _check_range("publish_rate", publish_rate, (int, float), MIN_PUBLISH_RATE, MAX_PUBLISH_RATE)
        with scope.audited(
            "tenant.limits_set", maxConcurrency=max_concurrency, publishRate=publish_rate
        ):
            scope.store.tenants.set_limits(name, Limits(max_concurrency, publish_rate))
        return self.limits(name)

    def erase(self, name: str, *, progress: erasure.Progress | None = None) -> Erased:
        """Remove all that the tenant has. After a crash, call it again: it goes on from there."""
        scope = self._as_administrator(name, "erase a tenant")
        scope.one_tenant("erase it")
        return erasure.erase_tenant(scope, progress)

    def being_erased(self) -> Sequence[str]:
        """Return the tenants whose erasure has begun and not finished."""
        self._scope.require_administrator("list erasures")
        return self._scope.store.tenants.being_erased()

    def export(self, name: str) -> Iterator[export.Record]:
        """Stream the tenant's history as records with a `type` and `data`. It holds no secret."""
        scope = self._as_administrator(name, "export a tenant")
        scope.one_tenant("export it")
        scope.record("tenant.exported")
        return export.export(scope)

    def _as_administrator(self, name: str, action: str) -> Scope:
        self._scope.require_administrator(action)
        return self._scope.for_tenant(name)


def _check_range(
    name: str, value: float | None, types: tuple[type, ...], low: float, high: float
) -> None:
    if value is not None and not (type(value) in types and low <= value <= high):
        number = "a number" if float in types else "a whole number"
        raise InvalidInput(f"{name} must be {number} from {low:,} to {high:,}, not {value!r:.40}")
