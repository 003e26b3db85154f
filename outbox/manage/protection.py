"""The routes to the deployment's handlers and brokers, which a tenant's token must leave alone."""

from collections.abc import Collection

from outbox.errors import Forbidden
from outbox.manage.scope import Scope
from outbox.model.topology import Binding


class Protected:
    """The exchanges and bindings by which the administrator leads events to such an endpoint."""

    def __init__(self, scope: Scope) -> None:
        store = scope.store
        endpoints = store.endpoint_catalog.ids_of_deployment(scope.tenant)
        sources = store.bindings.sources_of(scope.tenant, endpoints)
        self._between = store.bindings.between_exchanges(scope.tenant)
        self._of_staff = {one for one, by_tenant in self._between.items() if not by_tenant}
        self._exchanges = _leading_to(sources, self._of_staff)

    def check_exchange(self, name: str, action: str) -> None:
        if name in self._exchanges:
            raise _forbidden(f"{action} the exchange {name!r}")

    def check_new_binding(self, binding: Binding) -> None:
        """It would feed the endpoint the application's events that were not meant for it."""
        leading = _leading_to(self._exchanges, self._between)
        if binding.exchange in leading and binding not in self._between:
            raise _forbidden(f"bind to the exchange {binding.exchange!r}")

    def check_removal(self, binding: Binding) -> None:
        if binding in self._of_staff and binding.exchange in self._exchanges:
            raise _forbidden("remove this binding")


def _leading_to(exchanges: set[str], bindings: Collection[Binding]) -> set[str]:
    """Return these exchanges, and each one from which the bindings lead to them."""
    found = set(exchanges)
    while more := {one.source for one in bindings if one.exchange in found} - found:
        found |= more
    return found


def _forbidden(action: str) -> Forbidden:
    return Forbidden(
        f"only the administrator may {action}, since it leads to an endpoint of the deployment"
    )
