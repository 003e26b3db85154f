"""The two-phase recovery of stale claims. See docs/recovery.md."""

from recovery.mongo import MongoRecoveryStore
from recovery.phases import recover
from recovery.protocols import Message, Publisher, RecoveryStore, StaleClaim
from recovery.result import RecoveryResult

__all__ = [
    "Message",
    "MongoRecoveryStore",
    "Publisher",
    "RecoveryResult",
    "RecoveryStore",
    "StaleClaim",
    "recover",
]
