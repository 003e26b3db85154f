"""Storing the process's handlers as endpoints, and keeping their bindings true to the workers."""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from outbox.endpoints.handler.celery_app import TASK_HANDLER
from outbox.endpoints.handler.releases import declaration_of, endpoint_fields, in_force, updated
from outbox.errors import ConfigurationError
from outbox.handlers import Handler, handler_key
from outbox.model.endpoint import Endpoint
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.model.tasks import TASKS_TENANT, TaskMessage
from outbox.model.topology import BUILT_IN_EXCHANGES, ExchangeType
from outbox.store import Store
from outbox.store.deliveries.rows import Routable


def task_endpoints(store: Store, event: Routable) -> tuple[str, ...]:
    """Return the endpoint for an event on the tasks' exchange, or none if it is malformed."""
    now = store.clock.estimate()
    if event.tenant == TASKS_TENANT:
        return (_hand_over_endpoint(store),)
    try:
        message = TaskMessage.decode(event.body)
        if message.tracked and message.queue:
            return (store.tasks.ensure_endpoint(message.name, message.queue, now),)
    except (ValueError, TypeError, AttributeError):
        return ()
    return (_hand_over_endpoint(store),)


@lru_cache(maxsize=1)
def _hand_over_endpoint(store: Store) -> str:
    return store.endpoints.ensure_handler(TASK_HANDLER, store.clock.now())


class Declarations:
    """A worker calls `declare` at its start. Each heartbeat carries `ids`, and calls `follow`."""

    def __init__(self, store: Store, handlers: Iterable[Handler]) -> None:
        self._store = store
        self._handlers = list(handlers)
        self._own = {handler.key: declaration_of(handler) for handler in self._handlers}
        # By endpoint id, the declarations for which this process last wrote the bindings.
        self._bound: dict[str, Any] = {}
        self.ids = frozenset(declaration["id"] for declaration in self._own.values())

    def declare(self) -> None:
        for handler in self._handlers:
            self._bound[self._create_endpoint(handler)] = None
        self.follow()

    def follow(self) -> None:
        """Bring the endpoints up to date with the workers that have come or gone."""
        store = self._store

        @cache
        def live_ids() -> set[str]:
            workers = store.workers.alive(store.clock.now())
            return {id_ for worker in workers for id_ in worker.declarations}

        left = list(self._bound)
        while left:
            found = store.endpoints.load(left).values()
            left = [one.id for one in found if not self._follow(one, lambda id_: id_ in live_ids())]

    def _follow(self, endpoint: Endpoint, is_live: Callable[[str], bool]) -> bool:
        """Return False if the endpoint was out of date, and must be read again."""
        store, stored = self._store, list(endpoint.declarations)
        if (own := self._own.get(handler_key(endpoint.tenant, endpoint.name))) is None:
            return True  # A worker that started at the same moment has moved it to every tenant.
        now = store.clock.now()
        if (declarations := updated(stored, own, is_live, now)) != stored:
            store.endpoints.redeclare(endpoint, declarations, endpoint_fields(declarations))
            return False
        # Every worker does this, which makes up for one that died after it changed the endpoint.
        if self._bound[endpoint.id] != stored:
            keys = {(one["exchange"], key) for one in in_force(stored) for key in one["keys"]}
            store.routes.replace_declared(endpoint, keys)
            if not endpoint.block_on_failure:
                store.deliveries.settle_blocked_lines(endpoint.id, now)
            self._bound[endpoint.id] = stored
        return True

    def _create_endpoint(self, handler: Handler) -> str:
        store, tenant = self._store, handler.tenant
        if handler.transactional and store.schema.is_standalone():
            raise ConfigurationError(
                f"{handler.path} is transactional, but MongoDB is a standalone server: "
                "run it as a replica set (one member is enough)"
            )
        self._refuse_second_endpoint(handler)
        if tenant == EVERY_TENANT:
            tenant = DEFAULT_TENANT
            if handler_key(tenant, handler.name) not in self._own:
                store.endpoints.move_handler_to_every_tenant(tenant, handler.name)
        if handler.exchange not in BUILT_IN_EXCHANGES:
            store.routes.ensure_exchange(tenant, handler.exchange, ExchangeType.TOPIC)
        return store.endpoints.ensure_handler(handler, store.clock.now())

    def _refuse_second_endpoint(self, handler: Handler) -> None:
        """A change of `tenant` makes another endpoint, and both would get the same events."""
        for worker in self._store.workers.alive(self._store.clock.now()):
            if handler.key in worker.handlers:
                continue
            for key in worker.handlers - self._own.keys():
                tenant, _, name = key.partition(":")
                if name == handler.name and EVERY_TENANT in (tenant, handler.tenant):
                    raise ConfigurationError(
                        f"the worker {worker.name} has the handler {name!r} with another tenant=, "
                        "so each event would be handled twice: stop the workers of that release "
                        "first, or rename one of the handlers"
                    )
