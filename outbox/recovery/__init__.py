"""The two-phase recovery of stale claims. See docs/explanation/recovery.md."""

from outbox.recovery.mongo import MongoRecoveryStore
from outbox.recovery.phases import RecoveryResult, recover
from outbox.recovery.protocols import Message, Publisher, RecoveryStore, StaleClaim

__all__ = [
    "Message",
    "MongoRecoveryStore",
    "Publisher",
    "RecoveryResult",
    "RecoveryStore",
    "StaleClaim",
    "recover",
]
