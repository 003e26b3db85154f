"""`admin.endpoints`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any, TypedDict, Unpack

from outbox.endpoints import targets
from outbox.endpoints.targets import Target
from outbox.errors import ConfigurationError, Conflict, InvalidInput, NotFound
from outbox.manage import lifecycle
from outbox.manage.paging import DEFAULT_LIMIT, MAX_LIMIT, page_of, read_cursor
from outbox.manage.scope import Scope
from outbox.manage.views import EndpointInfo, Page, Published
from outbox.model.durations import to_seconds
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.names import (
    DEFAULT_EXCHANGE,
    DEFAULT_TENANT,
    EVERY_TENANT,
    SYSTEM_EXCHANGE,
    TEST_KEY_PREFIX,
)
from outbox.store.catalog.endpoints import new_endpoint_id, to_endpoint

DEFAULT_OVERLAP = "24h"


class Options(TypedDict, total=False):
    """What endpoints of every kind take. `keys` are bound from the exchange `source`."""

    keys: str | Iterable[str]
    source: str
    max_concurrency: int
    rate_limit: float | None
    block_on_failure: bool


class Endpoints:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def add(
        self,
        name: str,
        url: str,
        *,
        secret: str | None = None,
        signing: str | None = None,
        headers: Mapping[str, str] | None = None,
        method: str = "POST",
        **options: Unpack[Options],
    ) -> EndpointInfo:
        """Add a webhook. Without `secret` one is made, which `secret(name)` returns."""
        target = targets.webhook_target(
            url,
            secret=secret,
            signing=signing,
            headers=headers,
            method=method,
            allow_networks=self._scope.connection.settings.allow_networks,
        )
        return self._add(name, Kind.WEBHOOK, target, options)

    def add_celery(
        self,
        name: str,
        broker_url: str,
        task: str,
        *,
        queue: str | None = None,
        transport_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> EndpointInfo:
        """Add a task of another Celery app."""
        self._scope.require_administrator("add a Celery endpoint")
        target = targets.celery_target(
            broker_url, task, queue=queue, transport_options=transport_options
        )
        return self._add(name, Kind.CELERY, target, options)

    def add_kombu(
        self,
        name: str,
        broker_url: str,
        exchange: str,
        *,
        exchange_type: str = "topic",
        routing_key: str | None = None,
        transport_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> EndpointInfo:
        """Add an exchange on a message broker."""
        self._scope.require_administrator("add a kombu endpoint")
        target = targets.kombu_target(
            broker_url,
            exchange,
            exchange_type=exchange_type,
            routing_key=routing_key,
            transport_options=transport_options,
        )
        return self._add(name, Kind.KOMBU, target, options)

    def get(self, name: str) -> EndpointInfo:
        return self._view(self._scope.endpoint(name))

    def list(self, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT) -> Page[EndpointInfo]:
        """By tenant and name."""
        after = read_cursor(cursor, limit)
        found = self._scope.store.endpoint_catalog.page(self._scope.tenant, after, limit)
        return page_of((self._view(to_endpoint(row)) for row in found.rows), found.next)

    def update(
        self,
        name: str,
        *,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
        max_concurrency: int | None = None,
        rate_limit: float | EllipsisType | None = ...,
        block_on_failure: bool | None = None,
    ) -> EndpointInfo:
        """Change what is given. `rate_limit=None` lifts the limit. `url` may be a broker's."""
        scope = self._scope
        endpoint = scope.own_endpoint(name, "change")
        if endpoint.kind is Kind.HANDLER:
            raise Conflict(f"{name!r} is a handler: change its @handler, and restart the workers")
        given = {"max_concurrency": max_concurrency, "block_on_failure": block_on_failure}
        limits: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        if rate_limit is not ...:
            limits["rate_limit"] = rate_limit

        def edit(old: Endpoint) -> Endpoint:
            if (url, headers, method) != (None, None, None):
                old = lifecycle.with_target(scope, old, self._retarget(old, url, headers, method))
            return replace(old, **limits)

        changed = lifecycle.change(scope, endpoint, edit)
        if block_on_failure is False:
            scope.store.deliveries.settle_blocked_lines(changed.id, scope.now())
        return self._view(changed)

    def delete(self, name: str) -> None:
        """With its bindings. Its pending deliveries end as FAILED."""
        lifecycle.remove(self._scope, self._scope.own_endpoint(name, "delete"))

    def pause(self, name: str) -> EndpointInfo:
        """Hold its deliveries. Those that are being sent finish."""
        endpoint = self._scope.own_endpoint(name, "pause")
        return self._view(self._scope.store.endpoint_catalog.pause(endpoint.id))

    def resume(self, name: str) -> EndpointInfo:
        """Send again, whether it was paused, disabled, asked to wait or found dead."""
        endpoint = self._scope.own_endpoint(name, "resume")
        return self._view(self._scope.store.endpoint_catalog.resume(endpoint.id))

    def secret(self, name: str) -> str:
        """What the receiver verifies with: the `whsec_` secret, or the `whpk_` public key."""
        return targets.verification_key(self._open(self._webhook(name)))

    def rotate_secret(
        self,
        name: str,
        *,
        secret: str | None = None,
        overlap: float | str | timedelta = DEFAULT_OVERLAP,
    ) -> str:
        """Sign with a new secret, and during `overlap` with the old too. Returns the new."""
        scope = self._scope
        until = scope.now() + timedelta(seconds=to_seconds(overlap))

        def edit(old: Endpoint) -> Endpoint:
            target = targets.rotate(self._open(old), secret=secret, overlap_until=until)
            return lifecycle.with_target(scope, old, target)

        changed = lifecycle.change(scope, self._webhook(name), edit)
        return targets.verification_key(self._open(changed))

    def send_test(self, name: str) -> Published:
        """Publish an event that reaches this endpoint alone, whatever its bindings."""
        endpoint = self._scope.own_endpoint(name, "test")
        event_id = self._scope.connection.outbox.publish(
            TEST_KEY_PREFIX + endpoint.id,
            {"type": "outbox.test", "endpoint": name},
            exchange=SYSTEM_EXCHANGE,
            tenant=DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant,
        )
        return Published(event_id, duplicate=False)

    def reseal(self) -> int:
        """Encrypt every tenant's secrets under OUTBOX_SECRET_KEY. Returns how many needed it."""
        scope = self._scope
        scope.require_administrator("reseal secrets")
        count, problems = 0, []
        for endpoint in self._under_old_keys():
            try:
                lifecycle.change(
                    scope, endpoint, lambda old: lifecycle.with_target(scope, old, self._open(old))
                )
                count += 1
            except NotFound:
                continue
            except ConfigurationError as error:
                problems.append(f"{endpoint.tenant}:{endpoint.name}: {error}")
        if problems:
            raise ConfigurationError(
                f"resealed {count:,} endpoints, but not {len(problems):,}, such as {problems[0]}"
            )
        return count

    def _under_old_keys(self) -> Iterable[Endpoint]:
        store, after = self._scope.store, None
        while True:
            rows, after = store.endpoint_catalog.page(EVERY_TENANT, after, MAX_LIMIT)
            for endpoint in map(to_endpoint, rows):
                if endpoint.sealed and not self._scope.connection.box.is_current(endpoint.sealed):
                    yield endpoint
            if after is None:
                return

    def _add(self, name: str, kind: Kind, target: Target, options: Options) -> EndpointInfo:
        scope = self._scope
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        limits: dict[str, Any] = dict(options)
        source, keys = limits.pop("source", DEFAULT_EXCHANGE), limits.pop("keys", ())
        new = Endpoint(new_endpoint_id(), scope.one_tenant("add an endpoint"), name, kind, **limits)
        new = lifecycle.with_target(scope, new, target)
        return self._view(lifecycle.create(scope, new, source, keys))

    def _retarget(
        self, old: Endpoint, url: str | None, headers: Mapping[str, str] | None, method: str | None
    ) -> Target:
        target = self._open(old)
        if old.kind is Kind.WEBHOOK:
            networks = self._scope.connection.settings.allow_networks
            return targets.change_webhook(
                target, url=url, headers=headers, method=method, allow_networks=networks
            )
        if url is None or headers is not None or method is not None:
            raise InvalidInput(f"headers and method are for webhooks, and this is {old.kind}")
        return target if url == target.shown["broker"] else _on_broker(target, url)

    def _webhook(self, name: str) -> Endpoint:
        endpoint = self._scope.own_endpoint(name, "manage")
        if endpoint.kind is not Kind.WEBHOOK:
            raise Conflict(f"{name!r} is of kind {endpoint.kind}: only a webhook has a secret")
        return endpoint

    def _open(self, endpoint: Endpoint) -> Target:
        return targets.open_target(endpoint, self._scope.connection.box)

    def _view(self, endpoint: Endpoint | None) -> EndpointInfo:
        if endpoint is None:
            raise NotFound("the endpoint was deleted meanwhile")
        shown = self._scope.controls(endpoint)
        return EndpointInfo(
            id=endpoint.id,
            tenant=endpoint.tenant,
            name=endpoint.name,
            kind=endpoint.kind,
            target=dict(endpoint.target) if shown else {},
            state=endpoint.state,
            held=is_held(endpoint, self._scope.now()),
            max_concurrency=endpoint.max_concurrency,
            rate_limit=endpoint.rate_limit,
            block_on_failure=endpoint.block_on_failure,
            disabled_reason=endpoint.disabled_reason if shown else None,
            failures=endpoint.failures,
            failing_since=endpoint.failing_since,
            last_error=endpoint.last_error if shown else None,
            hold_until=endpoint.hold_until,
            probe_at=endpoint.probe_at,
            revision=endpoint.revision,
            created_at=endpoint.created_at,
        )


def is_held(endpoint: Endpoint, now: datetime) -> bool:
    return endpoint.is_held(now) or endpoint.probe_at is not None


def _on_broker(target: Target, url: str) -> Target:
    shown, options = target.shown, target.secret["transportOptions"]
    if "task" in shown:
        return targets.celery_target(
            url, shown["task"], queue=shown["queue"], transport_options=options
        )
    return targets.kombu_target(
        url,
        shown["exchange"],
        exchange_type=shown["exchangeType"],
        routing_key=shown.get("routingKey"),
        transport_options=options,
    )
