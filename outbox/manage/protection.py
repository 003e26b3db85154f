"""The routes to the deployment's own endpoints, which a tenant's token must leave alone."""

from outbox.errors import Forbidden
from outbox.manage.scope import Scope
from outbox.model.topology import Binding


class Protected:
    """The exchanges and bindings by which the administrator leads events to such an endpoint."""

    def __init__(self, scope: Scope) -> None:
        store = scope.store
        endpoints = store.endpoint_catalog.ids_of_deployment(scope.tenant)
        self._exchanges = store.bindings.sources_of(scope.tenant, endpoints)
        between = store.bindings.between_exchanges(scope.tenant)
        others = {binding for binding, by_tenant in between.items() if not by_tenant}
        self._bindings: set[Binding] = set()
        while leading := {binding for binding in others if binding.exchange in self._exchanges}:
            others -= leading
            self._bindings |= leading
            self._exchanges |= {binding.source for binding in leading}

    def check_exchange(self, name: str, action: str) -> None:
        if name in self._exchanges:
            raise _forbidden(f"{action} the exchange {name!r}")

    def check_binding(self, binding: Binding) -> None:
        if binding in self._bindings:
            raise _forbidden("remove this binding")


def _forbidden(action: str) -> Forbidden:
    return Forbidden(
        f"only the administrator may {action}, since it leads to an endpoint of the deployment"
    )
