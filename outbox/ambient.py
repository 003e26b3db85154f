"""The transaction that the calling code runs in, for calls that were given no session.

A transactional handler's `publish` joins it, and so commits or rolls back with the handler.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from outbox.errors import ConfigurationError

_session: ContextVar[Any] = ContextVar("outbox_session", default=None)


@contextmanager
def joining(session: Any) -> Iterator[None]:
    """Make `session` the current one within the block. With None, the block has none."""
    token = _session.set(session)
    try:
        yield
    finally:
        _session.reset(token)


def current() -> Any:
    """Return the session of `joining`, or None. An asyncio task may outlive that transaction."""
    session = _session.get()
    return session if session is not None and session.in_transaction else None


def session_for(client: Any) -> Any:
    """Return the session that a write of `client` must join, or None outside a transaction.

    The session may belong to another client with the same hosts: write through `session.client`.
    """
    sessions = [session for session in (current(), *_of_django()) if session is not None]
    for session in sessions:
        if session.client == client:
            return session
    if sessions:
        raise ConfigurationError(
            "a transaction is open here, but this outbox's client has other hosts or is of the "
            "other kind (sync or async), so the write would outlive a rollback. Make the outbox "
            "on the transaction's client, as in Outbox(session.client.get_default_database()), "
            "or use outbox.django. To write apart on purpose, pass a session of the outbox's client"
        )
    return None


def _of_django() -> list[Any]:
    """Return the sessions of this thread's atomic blocks, without loading Django."""
    if "django_mongodb_backend.base" not in sys.modules:
        return []
    opened = sys.modules["django.db"].connections.all(initialized_only=True)
    return [connection.session for connection in opened if connection.vendor == "mongodb"]
