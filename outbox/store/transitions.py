"""The updates that move a delivery from one status to the next. Callers add the condition."""

from datetime import datetime

from outbox.model.delivery import Reason
from outbox.model.names import Status
from outbox.store.collections import Document, unset

EXPIRED = "expired: its expiresAt passed before it could be delivered"
ENDPOINT_DELETED = "the endpoint was deleted"
EVENT_DELETED = "the event was deleted from the outbox"

RUN_FIELDS = ("run", "worker", "startedAt")
_CLAIM_FIELDS = ("claimTokens", "claimExpiresAt", *RUN_FIELDS)
_PLACES = ("readyFor", "wakeAt", "waitingIn")


def to_done(now: datetime) -> Document:
    return {
        "$set": {"status": Status.DONE, "finishedAt": now, "settleAt": now},
        "$unset": unset(*_CLAIM_FIELDS, "lastError"),
        "$inc": {"revision": 1},
    }


def to_failed(now: datetime, reason: Reason, error: str, count: str | None = None) -> Document:
    """`count` names the counter that this failure raises, if any."""
    return {
        "$set": {
            "status": Status.FAILED,
            "reason": reason,
            "lastError": error,
            "finishedAt": now,
            "settleAt": now,
        },
        "$unset": unset(*_CLAIM_FIELDS, *_PLACES),
        "$inc": {"revision": 1} | ({count: 1} if count else {}),
    }


def to_pending(due: datetime, error: str | None = None, count: str | None = None) -> Document:
    """From CLAIMED. The head of a line stays its head, so nothing overtakes a retry."""
    update: Document = {
        "$set": {"status": Status.PENDING, "dueAt": due, "wakeAt": due},
        "$unset": unset(*_CLAIM_FIELDS),
    }
    if error:
        update["$set"]["lastError"] = error
    if count:
        update["$inc"] = {count: 1}
    return update


def to_old_place(now: datetime, error: str | None = None, count: str | None = None) -> Document:
    """PENDING, and due since it last was: it must not wait behind its endpoint's backlog again."""
    update = to_pending(now, error, count)
    del update["$set"]["dueAt"]
    return update
