"""Storing the process's handlers as endpoints with their bindings."""

from collections.abc import Iterable
from typing import Any

from outbox.endpoints.handler.celery_app import TASK_HANDLER
from outbox.endpoints.options import OPTIONS
from outbox.errors import ConfigurationError, InvalidInput
from outbox.handlers import Handler
from outbox.model.names import EVERY_TENANT
from outbox.model.topology import BUILT_IN_EXCHANGES, ExchangeType
from outbox.store import Store

# A handler shapes its data itself, and its limits are arguments of their own.
_OPTIONS = {one.name: one for one in OPTIONS if not one.is_limit and one.name != "transform"}


def declare_task_endpoint(store: Store) -> None:
    """Give enqueued tasks their endpoint, where they wait for a worker that has the app."""
    declare_handlers(store, [TASK_HANDLER])


def declare_handlers(store: Store, handlers: Iterable[Handler]) -> None:
    for handler in handlers:
        if handler.transactional and store.schema.is_standalone():
            raise ConfigurationError(
                f"{handler.path} is transactional, but MongoDB is a standalone server: "
                "run it as a replica set (one member is enough)"
            )
        now = store.clock.now()
        endpoint_id = store.endpoints.declare_handler(handler, now, _stored_options(handler))
        if handler.exchange not in BUILT_IN_EXCHANGES and handler.tenant != EVERY_TENANT:
            store.routes.ensure_exchange(handler.tenant, handler.exchange, ExchangeType.TOPIC)
        store.routes.declare_handler(handler, endpoint_id)
        if not handler.block_on_failure:
            store.deliveries.settle_blocked_lines(endpoint_id, now)


def _stored_options(handler: Handler) -> dict[str, Any]:
    stored = {}
    for name, given in handler.options.items():
        if (option := _OPTIONS.get(name)) is None:
            raise ConfigurationError(
                f"the handler {handler.path} has no option {name!r}: see docs/handlers.md"
            )
        try:
            if (value := option.checked(given)) is not None:
                stored[option.stored_name] = option.stored(value)
        except InvalidInput as error:
            raise ConfigurationError(f"the handler {handler.path}: {error}") from None
    return stored
