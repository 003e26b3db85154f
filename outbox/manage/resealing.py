"""Encrypting all stored secrets again, after OUTBOX_SECRET_KEY has changed."""

from collections.abc import Iterator

from outbox.endpoints.kinds import open_target
from outbox.errors import ConfigurationError, Conflict, NotFound
from outbox.manage import lifecycle
from outbox.manage.configuring import configured
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.scope import Scope
from outbox.model.endpoint import Endpoint
from outbox.model.names import EVERY_TENANT
from outbox.store.catalog.endpoints import to_endpoint
from outbox.store.catalog.sources import SourceRow, keys_of, sealed_with


def reseal(scope: Scope) -> int:
    def sealed_anew(endpoint: Endpoint) -> Endpoint:
        return configured(scope, endpoint, open_target(endpoint, scope.connection.box), {})

    scope.require_administrator("reseal secrets")
    count, problems = 0, []
    with scope.audited("secrets.resealed") as details:
        for endpoint in _under_old_keys(scope):
            try:
                lifecycle.change(scope, endpoint, sealed_anew)
                count += 1
            except NotFound:
                continue
            except (ConfigurationError, Conflict) as error:
                problems.append(f"{endpoint.tenant}:{endpoint.name}: {error}")
        for source in scope.store.sources.all():
            try:
                count += _reseal_source(scope, source)
            except ConfigurationError as error:
                problems.append(f"the source {source['_id']}: {error}")
        details["count"] = count
    if problems:
        raise ConfigurationError(
            f"resealed {count:,}, but not {len(problems):,}, such as {problems[0]}"
        )
    return count


def _reseal_source(scope: Scope, source: SourceRow | None) -> bool:
    box, sources = scope.connection.box, scope.store.sources
    while source and not box.is_current(source["sealed"]):
        if sources.replace_if_unchanged(source, sealed_with(source, keys_of(source, box), box)):
            return True
        source = sources.find(source["_id"])
    return False


def _under_old_keys(scope: Scope) -> Iterator[Endpoint]:
    after = None
    while True:
        rows, after = scope.store.endpoint_catalog.page(EVERY_TENANT, after, MAX_LIMIT)
        for endpoint in map(to_endpoint, rows):
            if endpoint.sealed and not scope.connection.box.is_current(endpoint.sealed):
                yield endpoint
        if after is None:
            return
