"""`admin.queues`, for the Webhooq routes: a queue with one of its links is a webhook endpoint."""

from contextlib import suppress
from itertools import count

from outbox.endpoints.kinds import Target
from outbox.endpoints.webhook.spec import webhook_target
from outbox.errors import Conflict, NotFound
from outbox.manage import lifecycle
from outbox.manage.bindings import Bindings
from outbox.manage.endpoint_options import check_options, configured
from outbox.manage.exchanges import Exchanges
from outbox.manage.scope import Section, check_room
from outbox.manage.token_rules import check_words, default_options
from outbox.manage.views import BindingInfo
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.names import MAX_NAME, check_name
from outbox.model.topology import check_binding_key
from outbox.store.catalog.endpoints import new_endpoint_id

MAX_QUEUES = 10_000


class Queues(Section):
    def add(self, name: str) -> None:
        scope = self._scope
        self._check_rights()
        tenant = scope.one_tenant("add a queue")
        check_name("the queue", name)
        check_room("queues", scope.store.queues.count(tenant) + 1, scope.with_reserve(MAX_QUEUES))
        with scope.audited("queue.created", name):
            if not scope.store.queues.insert(tenant, name, scope.now()):
                raise Conflict(f"the queue {name!r} exists already: use it, or choose another name")

    def delete(self, name: str) -> None:
        """Delete the queue with its endpoints."""
        scope = self._scope
        self._require(name)
        with scope.audited("queue.deleted", name):
            self._remove_endpoints(name)
            scope.store.queues.delete(scope.tenant, name)
            self._remove_endpoints(name)  # A bind may have raced.

    def bind(self, name: str, url: str, *, source: str, key: str, method: str) -> BindingInfo:
        """The first link's endpoint has the queue's name. Later ones add `.2`, `.3` and so on."""
        scope = self._scope
        self._check_rights()
        networks = scope.settings.allow_networks
        target = webhook_target(url, method=method, allow_networks=networks)
        check_words(scope, [check_binding_key(key)])
        Exchanges(scope).get(source)
        self._require(name)
        endpoint = self._endpoint_for(name, target, source, key)
        if not scope.store.queues.exists(scope.tenant, name):
            self._remove_endpoints(name)
            raise scope.missing("queue", name)
        return Bindings(scope).add(source, key, endpoint=endpoint.name)

    def unbind(self, name: str, url: str, *, source: str, key: str, method: str) -> None:
        """The endpoint stays, and so do the deliveries that it has."""
        self._require(name)
        check_name("the exchange", source)
        check_binding_key(key)
        if endpoint := self._linked(name, url, method):
            with suppress(NotFound):
                return Bindings(self._scope).remove(source, key, endpoint=endpoint.name)
        # One answer serves both cases, or it would confirm a guess at the link's password.
        raise NotFound(f"the queue {name!r} has no binding with this link, exchange and key")

    def _check_rights(self) -> None:
        self._scope.require("manage", not_for_portal="use queues")

    def _require(self, name: str) -> None:
        self._check_rights()
        if not self._store.queues.exists(self._scope.tenant, check_name("the queue", name)):
            raise self._scope.missing("queue", name)

    def _remove_endpoints(self, name: str) -> None:
        for endpoint in self._store.endpoints.of_queue(self._scope.tenant, name):
            with self._scope.audited("endpoint.deleted", endpoint.name):
                lifecycle.remove(self._scope, endpoint)

    def _linked(self, name: str, url: str, method: str) -> Endpoint | None:
        store = self._store
        for endpoint in store.endpoints.of_queue(self._scope.tenant, name):
            stored = self._scope.open(endpoint).secret
            if (stored["url"], stored["method"]) == (url.strip(), method.upper()):
                return endpoint
        return None

    def _endpoint_for(self, queue: str, target: Target, source: str, key: str) -> Endpoint:
        """A new endpoint is made with its binding, so that a refusal of that leaves nothing."""
        scope = self._scope
        options = check_options(Kind.WEBHOOK, default_options(scope))
        while True:
            # In this order: whoever takes the name after this look makes our insert fail.
            name = self._free_name(queue)
            if found := self._linked(queue, target.secret["url"], target.secret["method"]):
                return found
            new = Endpoint(new_endpoint_id(), scope.tenant, name, Kind.WEBHOOK)
            new = configured(scope, new, target, options)
            with suppress(lifecycle.NameTaken):
                return lifecycle.create(scope, new, source, [key], queue)

    def _free_name(self, queue: str) -> str:
        store, tenant = self._store, self._scope.tenant
        known = {endpoint.name for endpoint in store.endpoints.of_queue(tenant, queue)}
        suffixes = (f".{number}" if number > 1 else "" for number in count(1))
        names = (queue[: MAX_NAME - len(suffix)] + suffix for suffix in suffixes)
        return next(n for n in names if n not in known and not store.endpoints.find(tenant, n))
