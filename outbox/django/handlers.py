"""Handlers that use Django's ORM."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from django.db import close_old_connections, reset_queries

from outbox import handlers
from outbox.django.database import mongo_connection
from outbox.errors import ConfigurationError
from outbox.model.event import Event
from outbox.model.names import EVERY_TENANT

log = logging.getLogger(__name__)


def handler(
    name: str, *, transactional: bool = False, using: str | None = None, **options: Any
) -> Callable[[handlers.Function], handlers.Function]:
    """Like `outbox.handler`, for a function that uses the ORM.

    With `transactional=True` it runs in an atomic block that also marks the delivery DONE, so its
    writes to the database `using` happen exactly once. It may take `(event)` or `(event, session)`.
    """

    def declare(function: handlers.Function) -> handlers.Function:
        call: Callable[..., Any] = function
        if transactional:
            call = _in_atomic_block(function, using)
            options["client"] = lambda: mongo_connection(using).connection
        handlers.handler(name, transactional=transactional, **options)(call)
        key = handlers.handler_key(options.get("tenant") or EVERY_TENANT, name)
        around = functools.partial(_like_a_request, transactional, using)
        handlers.declared[key] = replace(handlers.declared[key], around=around, binds_session=False)
        return function

    return declare


def _in_atomic_block(function: Callable[..., Any], using: str | None) -> Callable[..., Any]:
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigurationError(
            f"the handler {function.__qualname__} must be a plain function that returns, because "
            "Django has no async transactions"
        )
    signature = inspect.signature(function)
    takes_session = len(signature.parameters) > 1

    def call(event: Event, session: Any) -> Any:
        connection = mongo_connection(using)
        # This is the state that the backend's atomic() sets up. A retry starts without hooks.
        connection.session, connection.in_atomic_block_mongo = session, True
        connection.run_on_commit = []
        try:
            return function(event, session) if takes_session else function(event)
        finally:
            connection.session, connection.in_atomic_block_mongo = None, False

    functools.update_wrapper(call, function)
    if len(signature.parameters) == 1:
        # `outbox.handler` would follow this link, and refuse a function that takes no session.
        del call.__wrapped__  # type: ignore[attr-defined]
    return call


@contextmanager
def _like_a_request(transactional: bool, using: str | None) -> Iterator[None]:
    """Tidy the thread's connections as Django does, and run `on_commit` hooks after a commit."""
    reset_queries()
    close_old_connections()
    try:
        yield
        if transactional:
            try:
                mongo_connection(using).run_and_clear_commit_hooks()
            except Exception:
                log.exception("an on_commit hook raised after the delivery was DONE")
    finally:
        if transactional:
            mongo_connection(using).run_on_commit = []
        close_old_connections()
