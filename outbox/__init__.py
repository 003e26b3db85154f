"""A transactional outbox for MongoDB. What `__all__` lists is public; the rest is internal.

Names load on first use, so that a producer never pays for the delivery side.
"""

from typing import TYPE_CHECKING

from outbox import lazy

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
else:
    __getattr__ = lazy.loader(__name__)
    __all__ = sorted(" ".join(lazy.NAMES[__name__].values()).split())
