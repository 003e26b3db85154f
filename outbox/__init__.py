"""A transactional outbox for MongoDB. What `__all__` lists is public; the rest is internal.

Names load on first use, so that a producer never pays for the delivery side.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outbox.errors import BadSignature as BadSignature
    from outbox.errors import ConfigurationError as ConfigurationError
    from outbox.errors import Conflict as Conflict
    from outbox.errors import Forbidden as Forbidden
    from outbox.errors import InvalidEvent as InvalidEvent
    from outbox.errors import InvalidInput as InvalidInput
    from outbox.errors import NotFound as NotFound
    from outbox.errors import OutboxError as OutboxError
    from outbox.handlers import Reject as Reject
    from outbox.handlers import Retry as Retry
    from outbox.handlers import handler as handler
    from outbox.inbox import AsyncInbox as AsyncInbox
    from outbox.inbox import Inbox as Inbox
    from outbox.inbox import InboxMessage as InboxMessage
    from outbox.manage import Admin as Admin
    from outbox.model.event import Event as Event
    from outbox.publishing import AsyncOutbox as AsyncOutbox
    from outbox.publishing import NewEvent as NewEvent
    from outbox.publishing import Outbox as Outbox

_HOMES = {
    "Admin": "outbox.manage",
    "AsyncOutbox": "outbox.publishing",
    "AsyncInbox": "outbox.inbox",
    "BadSignature": "outbox.errors",
    "ConfigurationError": "outbox.errors",
    "Conflict": "outbox.errors",
    "Event": "outbox.model.event",
    "Inbox": "outbox.inbox",
    "InboxMessage": "outbox.inbox",
    "Forbidden": "outbox.errors",
    "InvalidEvent": "outbox.errors",
    "InvalidInput": "outbox.errors",
    "NewEvent": "outbox.publishing",
    "NotFound": "outbox.errors",
    "Outbox": "outbox.publishing",
    "OutboxError": "outbox.errors",
    "Reject": "outbox.handlers",
    "Retry": "outbox.handlers",
    "handler": "outbox.handlers",
}
__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'outbox' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
