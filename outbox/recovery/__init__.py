"""The two-phase recovery of stale claims. See docs/explanation/recovery.md."""

from outbox.recovery.mongo import MongoRecoveryStore
from outbox.recovery.phases import recover
from outbox.recovery.protocols import Message, Publisher, RecoveryStore, StaleClaim
from outbox.recovery.result import RecoveryResult

__all__ = [
    "Message",
    "MongoRecoveryStore",
    "Publisher",
    "RecoveryResult",
    "RecoveryStore",
    "StaleClaim",
    "recover",
]
