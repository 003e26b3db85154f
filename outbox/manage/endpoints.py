"""`admin.endpoints`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from types import EllipsisType
from typing import Any, Unpack

from outbox.endpoints import checks
from outbox.endpoints.kinds import Secret, Target, changeable_fields, open_target, spec_of
from outbox.endpoints.options import KEYS, SOURCE, Options
from outbox.errors import Conflict, InvalidInput, NotFound
from outbox.manage import lifecycle, portal_events, previews, token_rules
from outbox.manage.backfills import start_backfill
from outbox.manage.configuring import check_options, configured, retargeted
from outbox.manage.consumer import Consumer, endpoint_of_secret
from outbox.manage.endpoint_info import info_of
from outbox.manage.event_types import EventTypes
from outbox.manage.events import find_event
from outbox.manage.exchanges import Exchanges
from outbox.manage.paging import DEFAULT_LIMIT, page_of, read_cursor
from outbox.manage.resealing import reseal
from outbox.manage.scope import Scope
from outbox.manage.views import BackfillInfo, EndpointInfo, Page, Preview, Published
from outbox.model.durations import to_seconds
from outbox.model.endpoint import CUSTOMER_KINDS, Endpoint, EndpointHealth, Kind, kind_of
from outbox.model.names import (
    DEFAULT_EXCHANGE,
    DEFAULT_TENANT,
    EVERY_TENANT,
    EXAMPLE_HEADER,
    MAX_NAME,
    SYSTEM_EXCHANGE,
    TEST_KEY_PREFIX,
)
from outbox.model.payload import JSON_TYPE, to_json
from outbox.store.catalog.endpoints import new_endpoint_id, to_endpoint
from outbox.store.monitoring.health import UNWELL

DEFAULT_OVERLAP = "24h"

_HEALTHS = {one.value: {one} for one in EndpointHealth} | {
    "unwell": set(EndpointHealth) - {EndpointHealth.HEALTHY}
}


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
        target = {"secret": secret, "signing": signing, "headers": headers, "method": method}
        return self.add_kind(Kind.WEBHOOK, name, url=url, **target, **options)

    def add_pull(self, name: str, **options: Unpack[Options]) -> EndpointInfo:
        """Add an endpoint whose consumers fetch its events. They log in with `secret(name)`."""
        return self.add_kind(Kind.PULL, name, **options)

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
        target = {"task": task, "queue": queue, "transport_options": transport_options}
        return self.add_kind(Kind.CELERY, name, broker_url=broker_url, **target, **options)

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
        route = {"exchange": exchange, "exchange_type": exchange_type, "routing_key": routing_key}
        target = {"broker_url": broker_url, "transport_options": transport_options}
        return self.add_kind(Kind.KOMBU, name, **target, **route, **options)

    def add_kind(self, kind: str, name: str, /, **given: Any) -> EndpointInfo:
        """Add an endpoint of any kind, from that kind's fields and the options."""
        scope, spec = self._scope, spec_of(kind)
        scope.require("manage")
        scope.refuse_tasks("add an endpoint")
        if scope.tenant == EVERY_TENANT:
            scope.require_administrator("add an endpoint for every tenant")
        if kind not in CUSTOMER_KINDS:
            scope.require_administrator(f"add a {kind} endpoint")
        if spec.build is None:
            raise InvalidInput(f"a {kind} is declared in code, and cannot be added")
        fields = {one.name: given.pop(one.name) for one in spec.fields if one.name in given}
        keys, source = (one.checked(given.pop(one.name, one.default)) for one in (KEYS, SOURCE))
        defaults = token_rules.default_options(scope)
        given |= {option: value for option, value in defaults.items() if given.get(option) is None}
        options = check_options(kind, given)
        new = Endpoint(new_endpoint_id(), scope.tenant, name, kind_of(kind))
        new = configured(scope, new, spec.build(scope.connection.settings, **fields), options)
        return self._view(lifecycle.create(scope, new, source, keys))

    def get(self, name: str) -> EndpointInfo:
        return self._view(self._scope.endpoint(name))

    def list(
        self,
        *,
        health: str | None = None,
        search: str | None = None,
        cursor: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Page[EndpointInfo]:
        """List endpoints by tenant and name. `search` is a part of the name.

        `health` is one of the values of `EndpointInfo.health`, or "unwell" for all but healthy.
        """
        scope, after = self._scope, read_cursor(cursor, limit)
        scope.require("read")
        if health is not None and health not in _HEALTHS:
            raise InvalidInput(f"the health {health!r:.40} is not known: use {', '.join(_HEALTHS)}")
        if search is not None:
            search = checks.text("the search", MAX_NAME)(search)
        catalog = scope.store.endpoint_catalog
        query = catalog.matching(
            search=search, portal=scope.rights.portal, shared=not scope.restricted
        )
        if health not in (None, EndpointHealth.HEALTHY):
            query |= UNWELL
        found, now = catalog.page(scope.tenant, after, limit, query), scope.now()
        wanted = _HEALTHS[health] if health else set(EndpointHealth)
        shown = (one for one in map(to_endpoint, found.rows) if one.health(now) in wanted)
        return page_of((info_of(scope, one, now) for one in shown), found.next)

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
        keys: str | Iterable[str] | None = None,
        source: str | None = None,
        revision: int | None = None,
        **more: Any,
    ) -> EndpointInfo:
        """Change what is given. `more` are the other options of `add`, and None removes one.

        `url` may be a broker's. `keys` replace the bindings from `source`. With `revision`, the
        call raises Conflict if the endpoint has changed since it had that one.
        """
        scope = self._scope
        endpoint = scope.own_endpoint(name, "change")
        if endpoint.kind is Kind.HANDLER:
            raise Conflict(f"{name!r} is a handler: change its @handler, and restart the workers")
        fields = {"url": url, "headers": headers, "method": method}
        fields |= {one.name: more.pop(one.name) for one in changeable_fields() if one.name in more}
        fields = {field: value for field, value in fields.items() if value is not None}
        given = {"max_concurrency": max_concurrency, "block_on_failure": block_on_failure}
        more |= {option: value for option, value in given.items() if value is not None}
        more |= {} if rate_limit is ... else {"rate_limit": rate_limit}
        options = check_options(endpoint.kind, more)
        wanted = None if keys is None else KEYS.checked(keys)
        if keys is not None:
            Exchanges(scope).get(source or DEFAULT_EXCHANGE)
        elif source is not None:
            raise InvalidInput("source says whose bindings keys replace: give keys too")

        def edit(scope: Scope, old: Endpoint) -> Endpoint:
            is_resealed = fields or not all(one.is_limit for one in options)
            target = retargeted(scope, old, fields) if is_resealed else None
            if target and url is not None:
                token_rules.check_credentials_stay(scope, old, target, headers, options)
            return configured(scope, old, target, options)

        def save(scope: Scope) -> Endpoint:
            exchange = source or DEFAULT_EXCHANGE
            saved = lifecycle.update(
                scope, endpoint, partial(edit, scope), revision, exchange, wanted
            )
            if "filter" in more or wanted is not None:
                scope.routes_changed()  # Routing reads the filters with the routes.
            return saved

        changed = save(scope) if keys is None else lifecycle.atomically(scope, save)
        if block_on_failure is False:
            scope.store.deliveries.settle_blocked_lines(changed.id, scope.now())
        return self._view(changed)

    def delete(self, name: str, *, revision: int | None = None) -> None:
        """Delete the endpoint with its bindings. Its pending deliveries end as FAILED."""
        endpoint = self._scope.own_endpoint(name, "delete")
        lifecycle.check_revision(endpoint, revision)
        with self._scope.audited("endpoint.deleted", name):
            lifecycle.remove(self._scope, endpoint)

    def pause(self, name: str) -> EndpointInfo:
        """Hold its deliveries. Those that are being sent finish."""
        endpoint = self._scope.own_endpoint(name, "pause")
        with self._scope.audited("endpoint.paused", name):
            return self._view(self._scope.store.endpoint_catalog.pause(endpoint.id))

    def resume(self, name: str) -> EndpointInfo:
        """Send again, whether it was paused, disabled, asked to wait or found dead."""
        endpoint = self._scope.own_endpoint(name, "resume")
        with self._scope.audited("endpoint.resumed", name):
            return self._view(self._scope.store.endpoint_catalog.resume(endpoint.id))

    def secret(self, name: str) -> str:
        """A receiver's `whsec_` secret or `whpk_` public key, or a pull consumer's token."""
        endpoint, kinds_secret = self._with_secret(name)
        key = kinds_secret.read(endpoint.id, self._open(endpoint))
        self._scope.record("endpoint.secret_read", name)
        return key

    def rotate_secret(
        self,
        name: str,
        *,
        secret: str | None = None,
        overlap: float | str | timedelta = DEFAULT_OVERLAP,
    ) -> str:
        """Return a new secret. During `overlap` the old one signs, or logs in, too."""
        scope = self._scope
        until = scope.now() + timedelta(seconds=to_seconds(overlap))
        endpoint, kinds_secret = self._with_secret(name)

        def edit(old: Endpoint) -> Endpoint:
            target = self._open(old)
            rotated = kinds_secret.rotate(target, secret=secret, overlap_until=until)
            return configured(scope, old, replace(rotated, options=target.options), {})

        with scope.audited("endpoint.secret_rotated", name):
            changed = lifecycle.change(scope, endpoint, edit)
        return kinds_secret.read(changed.id, self._open(changed))

    def consumer(self, name: str, *, secret: str | None = None) -> Consumer:
        """Receive from a pull endpoint. Its `secret` stands in for this caller's rights."""
        connection = self._scope.connection
        if secret is not None:
            return Consumer(connection, partial(endpoint_of_secret, connection, name, secret))
        return Consumer(connection, partial(self._scope.own_endpoint, name, "receive from"))

    def send_test(self, name: str, event_type: str | None = None) -> Published:
        """Publish an event that reaches this endpoint alone, whatever its bindings and filter.

        With `event_type`, its payload is that type's example from the catalogue.
        """
        scope = self._scope
        endpoint = scope.own_endpoint(name, "test")
        # The tenant `default` reads this event, and must not learn of an endpoint for every tenant.
        is_hidden = endpoint.tenant == EVERY_TENANT and endpoint.kind is not Kind.HANDLER
        payload: object = {"type": "outbox.test", "endpoint": None if is_hidden else name}
        if event_type is not None:
            if (example := EventTypes(scope).get(event_type).example) is None:
                raise Conflict(f"the event type {event_type!r} has no example: give it one")
            payload = to_json(example, "the example")
        token_rules.check_test_rate(scope)
        with scope.audited("endpoint.tested", name):
            event_id = scope.connection.outbox.publish(
                TEST_KEY_PREFIX + endpoint.id,
                payload,
                exchange=SYSTEM_EXCHANGE,
                tenant=DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant,
                content_type=JSON_TYPE,
                headers={"outbox-test": "true"}
                | ({EXAMPLE_HEADER: event_type} if event_type else {}),
            )
        return Published(event_id, duplicate=False)

    def backfill(
        self, name: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> BackfillInfo:
        """Have the workers send it the retained events that its bindings and filter match.

        It gets none twice. This returns at once, and `get(name).backfill` shows the progress.
        """
        return start_backfill(self._scope, name, since, until)

    def preview(
        self,
        name: str | None = None,
        *,
        transform: str | None = None,
        filter: Mapping[str, Any] | None = None,
        event_id: str | None = None,
        ref: str | None = None,
        payload: object = None,
        routing_key: str = previews.SAMPLE_KEY,
        bindings: Mapping[str, Iterable[str]] | None = None,
    ) -> Preview:
        """Show what the endpoint would get for a stored event, or for a sample `payload`.

        A `transform`, a `filter` or `bindings` (keys by exchange) stand in for the endpoint's own.
        """
        scope = self._scope
        scope.require("manage")
        endpoint = Endpoint("", scope.tenant, "", Kind.WEBHOOK)
        if name is not None:
            endpoint = scope.own_endpoint(name, "preview")
        given = {"transform": transform, "filter": filter}
        options = check_options(endpoint.kind, {k: v for k, v in given.items() if v is not None})
        if (payload is None) == (event_id is None and ref is None):
            raise InvalidInput("give either a stored event or a sample payload")
        if payload is None:
            document = find_event(scope, event_id, ref, whole=True)
            if portal_events.concealing_endpoint(scope, document):
                scope.refuse_portal("preview an event that it gets through a transform")
            event = previews.stored_event(scope, document)
        else:
            event = previews.sample_event(scope, payload, routing_key)
        is_bound = None
        if (name or bindings) and (payload is None or routing_key != previews.SAMPLE_KEY):
            is_bound = previews.is_bound(scope, endpoint, event, bindings)
        return previews.preview(configured(scope, endpoint, None, options), event, is_bound)

    def reseal(self) -> int:
        """Encrypt every tenant's secrets under OUTBOX_SECRET_KEY. Returns how many needed it."""
        return reseal(self._scope)

    def _with_secret(self, name: str) -> tuple[Endpoint, Secret]:
        endpoint = self._scope.own_endpoint(name, "manage")
        if not (secret := spec_of(endpoint.kind).secret):
            raise Conflict(f"{name!r} is of kind {endpoint.kind}, which has no secret")
        return endpoint, secret

    def _open(self, endpoint: Endpoint) -> Target:
        return open_target(endpoint, self._scope.connection.box)

    def _view(self, endpoint: Endpoint | None) -> EndpointInfo:
        if endpoint is None:
            raise NotFound("the endpoint was deleted meanwhile")
        return info_of(self._scope, endpoint, self._scope.now())


def is_held(endpoint: Endpoint, now: datetime) -> bool:
    return endpoint.is_held(now) or endpoint.probe_at is not None
