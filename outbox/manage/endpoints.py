"""`admin.endpoints`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from types import EllipsisType
from typing import Any, Unpack

from outbox.endpoints import checks
from outbox.endpoints.kinds import changeable_fields, spec_of
from outbox.endpoints.options import KEYS, SOURCE, Options
from outbox.errors import Conflict, InvalidInput, NotFound, Unauthorized
from outbox.manage import lifecycle, previews, token_rules
from outbox.manage.consumer import Consumer, endpoint_of_secret
from outbox.manage.endpoint_options import check_options, configured, retargeted
from outbox.manage.endpoint_views import backfill_info, info_of
from outbox.manage.event_lookup import concealing_endpoint, find_event
from outbox.manage.event_types import EventTypes
from outbox.manage.exchanges import Exchanges
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.scope import Scope
from outbox.manage.secrets import EndpointSecrets
from outbox.manage.views import BackfillInfo, EndpointInfo, Page, Preview, Published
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
from outbox.publishing.documents import NewEvent, draft_all
from outbox.publishing.steps import run
from outbox.store.catalog.endpoints import new_endpoint_id

_EPOCH = datetime.fromtimestamp(0, UTC)
_HEALTHS = {one.value: {one} for one in EndpointHealth} | {
    "unwell": set(EndpointHealth) - {EndpointHealth.HEALTHY}
}


class Endpoints(EndpointSecrets):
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
        new = configured(scope, new, spec.build(scope.settings, **fields), options)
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
        scope, after = self._scope, self._position(cursor, limit)
        scope.require("read")
        if health is not None and health not in _HEALTHS:
            raise InvalidInput(f"the health {health!r:.40} is not known: use {', '.join(_HEALTHS)}")
        if search is not None:
            search = checks.text("the search", MAX_NAME)(search)
        found = scope.store.endpoints.page(
            scope.tenant,
            after,
            limit,
            search=search,
            portal=scope.rights.portal,
            shared=not scope.restricted,
            unwell=health not in (None, EndpointHealth.HEALTHY),
        )
        now = scope.now()
        wanted = _HEALTHS[health] if health else set(EndpointHealth)
        shown = (
            one for one in map(Endpoint.from_document, found.rows) if one.health(now) in wanted
        )
        return self._page((info_of(scope, one, now) for one in shown), found.next)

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
        exchange = source or DEFAULT_EXCHANGE
        if keys is not None:
            Exchanges(scope).get(exchange)
        elif source is not None:
            raise InvalidInput("source says whose bindings keys replace: give keys too")

        def edit(scope: Scope, old: Endpoint) -> Endpoint:
            token_rules.check_unlocked(scope, old, {o.name for o in options if not o.is_limit})
            is_resealed = fields or not all(one.is_limit for one in options)
            target = retargeted(scope, old, fields) if is_resealed else None
            if target and old.kind is Kind.WEBHOOK:
                token_rules.check_credentials_stay(scope, old, target, headers, options)
            new = configured(scope, old, target, options)
            # What the staff give is theirs from now on, even if the value stays the same.
            taken_over = set() if scope.rights.portal else {one.name for one in options}
            new = replace(new, portal_options=new.portal_options - taken_over)
            if "transform" in taken_over:
                token_rules.check_no_filter_of_customer(new)
            return new

        changed = lifecycle.update(scope, endpoint, edit, revision, exchange, wanted)
        if block_on_failure is False:
            scope.store.deliveries.settle_blocked_lines(changed.id, scope.now())
        return self._view(changed)

    def delete(self, name: str, *, revision: int | None = None) -> None:
        """Delete the endpoint with its bindings. Its pending deliveries end as FAILED."""
        endpoint = self._scope.own_endpoint(name, "delete")
        lifecycle.check_revision(endpoint, revision)
        token_rules.check_subscriptions(self._scope, endpoint)
        with self._scope.audited("endpoint.deleted", endpoint.name):
            lifecycle.remove(self._scope, endpoint)

    def pause(self, name: str) -> EndpointInfo:
        """Hold its deliveries. Those that are being sent finish."""
        endpoint = self._scope.own_endpoint(name, "pause")
        with self._scope.audited("endpoint.paused", endpoint.name):
            return self._view(self._scope.store.endpoints.pause(endpoint.id))

    def resume(self, name: str) -> EndpointInfo:
        """Send again, whether it was paused, disabled, asked to wait or found dead."""
        endpoint = self._scope.own_endpoint(name, "resume")
        with self._scope.audited("endpoint.resumed", endpoint.name):
            return self._view(self._scope.store.endpoints.resume(endpoint.id))

    def consumer(self, name: str, *, secret: str | None = None) -> Consumer:
        """Receive from a pull endpoint. Its `secret` stands in for this caller's rights."""
        connection = self._scope.connection
        if secret is not None:
            return Consumer(connection, partial(endpoint_of_secret, connection, name, secret))
        return Consumer(connection, partial(self._to_receive_from, name))

    def _to_receive_from(self, name: str) -> Endpoint:
        """A consumer may wait for a minute, in which its token can be revoked or expire."""
        scope = self._scope
        token = scope.rights.token
        if token and not scope.store.tokens.find_live([token.id], scope.now()):
            raise Unauthorized("the token is revoked or expired: ask the administrator for one")
        return scope.own_endpoint(name, "receive from")

    def send_test(self, name: str, event_type: str | None = None) -> Published:
        """Publish an event that reaches this endpoint alone, whatever its bindings and filter.

        With `event_type`, its payload is that type's example from the catalogue.
        """
        scope = self._scope
        endpoint = scope.own_endpoint(name, "test")
        # The tenant `default` reads this event, and must not learn of an endpoint for every tenant.
        payload: object = {"type": "outbox.test", "endpoint": None if endpoint.is_hidden else name}
        if event_type is not None:
            if (example := EventTypes(scope).get(event_type).example) is None:
                raise Conflict(f"the event type {event_type!r} has no example: give it one")
            payload = to_json(example, "the example")
        token_rules.check_test_rate(scope)
        tenant = DEFAULT_TENANT if endpoint.tenant == EVERY_TENANT else endpoint.tenant
        headers = {"outbox-test": "true"} | ({EXAMPLE_HEADER: event_type} if event_type else {})
        key = TEST_KEY_PREFIX + endpoint.id
        event = NewEvent(
            key, payload, exchange=SYSTEM_EXCHANGE, content_type=JSON_TYPE, headers=headers
        )
        (draft,) = drafts = draft_all([event], tenant, scope.settings.max_payload)
        with scope.audited("endpoint.tested", endpoint.name):
            run(scope.connection.writer.write(drafts, None))
        return Published(draft.document["eventId"], duplicate=False)

    def backfill(
        self, name: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> BackfillInfo:
        """Have the workers send it the retained events that its bindings and filter match.

        It gets none twice. This returns at once, and `get(name).backfill` shows the progress.
        """
        scope = self._scope
        latest = scope.store.clock.ask() + timedelta(milliseconds=1)
        since = _moment("since", since or _EPOCH)
        until = min(_moment("until", until or latest), latest)
        if since >= until:
            raise InvalidInput("since must be before until, and in the past")
        endpoint = scope.own_endpoint(name, "backfill")
        token_rules.check_backfill(scope, endpoint)
        with scope.audited("endpoint.backfilled", endpoint.name):
            lifecycle.start_backfill(scope, endpoint, since, until)
        return backfill_info(scope, scope.endpoint(name))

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
            token_rules.check_preview(scope, endpoint)
        given = {"transform": transform, "filter": filter}
        options = check_options(endpoint.kind, {k: v for k, v in given.items() if v is not None})
        is_sample = payload is not None
        if is_sample == (event_id is not None or ref is not None):
            raise InvalidInput("give either a stored event or a sample payload")
        if is_sample:
            event = previews.sample_event(scope, payload, routing_key)
        else:
            document = find_event(scope, event_id, ref, whole=True)
            if concealing_endpoint(scope, document):
                scope.refuse_portal("preview an event that it gets through a transform")
            event = previews.stored_event(scope, document)
        is_bound = None
        if (name or bindings) and (not is_sample or routing_key != previews.SAMPLE_KEY):
            is_bound = previews.is_bound(scope, endpoint, event, bindings, is_sample=is_sample)
        return previews.preview(configured(scope, endpoint, None, options), event, is_bound)

    def _view(self, endpoint: Endpoint | None) -> EndpointInfo:
        if endpoint is None:
            raise NotFound("the endpoint was deleted meanwhile")
        return info_of(self._scope, endpoint, self._scope.now())


def _moment(what: str, time: object) -> datetime:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise InvalidInput(f"{what} must be a datetime with a time zone")
    return max(time, _EPOCH)
