"""Reading, rotating and resealing secrets. It is a part of `admin.endpoints`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from outbox.endpoints.kinds import Secret, spec_of
from outbox.errors import ConfigurationError, Conflict, NotFound
from outbox.manage import lifecycle
from outbox.manage.endpoint_options import configured
from outbox.manage.paging import MAX_LIMIT, batches
from outbox.manage.scope import Section
from outbox.model.durations import Duration, to_seconds
from outbox.model.endpoint import Endpoint
from outbox.model.names import EVERY_TENANT
from outbox.store.catalog.sources import SourceRow, keys_of, sealed_with

DEFAULT_OVERLAP = "24h"


class EndpointSecrets(Section):
    def secret(self, name: str) -> str:
        """A receiver's `whsec_` secret or `whpk_` public key, or a pull consumer's token."""
        endpoint, of_kind = self._with_secret(name)
        key = of_kind.read(endpoint.id, self._scope.open(endpoint))
        self._scope.record("endpoint.secret_read", endpoint.name)
        return key

    def rotate_secret(
        self,
        name: str,
        *,
        secret: str | None = None,
        overlap: Duration = DEFAULT_OVERLAP,
        revision: int | None = None,
    ) -> str:
        """Return a new secret. During `overlap` the old one signs, or logs in, too."""
        scope = self._scope
        until = scope.now() + timedelta(seconds=to_seconds(overlap))
        endpoint, of_kind = self._with_secret(name)

        def edit(old: Endpoint) -> Endpoint:
            lifecycle.check_revision(old, revision)
            target = scope.open(old)
            rotated = of_kind.rotate(target, secret=secret, overlap_until=until)
            return configured(scope, old, replace(rotated, options=target.options), {})

        with scope.audited("endpoint.secret_rotated", endpoint.name):
            changed = lifecycle.change(scope, endpoint, edit)
        return of_kind.read(changed.id, scope.open(changed))

    def reseal(self) -> int:
        """Encrypt every tenant's secrets under OUTBOX_SECRET_KEY. Returns how many needed it."""
        self._scope.require_administrator("reseal secrets")
        count, problems = 0, []
        with self._scope.audited("secrets.resealed") as details:
            for name, reseal in self._resealings():
                try:
                    count += reseal()
                except (ConfigurationError, Conflict) as error:
                    problems.append(f"{name}: {error}")
            details["count"] = count
        if problems:
            raise ConfigurationError(
                f"resealed {count:,}, but not {len(problems):,}, such as {problems[0]}"
            )
        return count

    def _resealings(self) -> Iterator[tuple[str, partial[bool]]]:
        read = partial(self._store.endpoints.page, EVERY_TENANT, limit=MAX_LIMIT)
        for endpoint in (Endpoint.from_document(row) for rows in batches(read) for row in rows):
            yield f"{endpoint.tenant}:{endpoint.name}", partial(self._reseal_endpoint, endpoint)
        for source in self._store.sources.all():
            yield f"the source {source['_id']}", partial(self._reseal_source, source)

    def _reseal_endpoint(self, endpoint: Endpoint) -> bool:
        scope = self._scope
        if endpoint.sealed and not scope.box.is_current(endpoint.sealed):
            with suppress(NotFound):
                lifecycle.change(
                    scope, endpoint, lambda old: configured(scope, old, scope.open(old), {})
                )
                return True
        return False

    def _reseal_source(self, source: SourceRow | None) -> bool:
        box, sources = self._scope.box, self._store.sources
        while source and not box.is_current(source["sealed"]):
            if sources.replace_if_unchanged(source, sealed_with(source, keys_of(source, box), box)):
                return True
            source = sources.find(source["_id"])
        return False

    def _with_secret(self, name: str) -> tuple[Endpoint, Secret]:
        endpoint = self._scope.own_endpoint(name, "manage")
        if not (secret := spec_of(endpoint.kind).secret):
            raise Conflict(f"{name!r} is of kind {endpoint.kind}, which has no secret")
        return endpoint, secret
