"""One event on its way to one endpoint: its id, its claim and its attempt."""

import hashlib
import math
import os
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import bson
from bson import ObjectId

from outbox.model.names import Status
from outbox.model.tasks import digests_in

TOKEN_LENGTH = 24
IDENTITY_LENGTH = 40

CANCELLED = "cancelled by an operator"
ENDPOINT_DELETED = "the endpoint was deleted"
EVENT_DELETED = "the event was deleted from the outbox"
EXPIRED = "expired: its expiresAt passed before it could be delivered"
TRANSFORM_FAILED = "the transform failed"
VANISHED = "the worker vanished, or lost its claim, during this attempt"


class Reason(StrEnum):
    """Why a delivery is FAILED."""

    EXHAUSTED = "exhausted"
    CRASHED = "crashed"
    REJECTED = "rejected"
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    UNSENDABLE = "unsendable"


# Somebody chose these endings, so they do not make the event a dead letter.
NOT_DEAD = (Reason.CANCELLED, Reason.EXPIRED)


class Claim(NamedTuple):
    """All that a delivery task carries: ids, and never a body or a secret."""

    event_id: str
    delivery_id: str
    token: str

    @property
    def task_id(self) -> str:
        return f"{self.event_id}:{self.delivery_id[TOKEN_LENGTH:]}:{self.token}"


@dataclass(slots=True)
class Run:
    """A claim that a worker has started."""

    id: str  # The claims that were started together share it. It fences every later write.
    token: str  # The message with this token started it.
    delivery_id: str
    event_document_id: Any
    endpoint_id: str
    tenant: str
    attempt: int
    failures: int
    crashes: int
    created_at: datetime
    started_at: datetime
    expires_at: datetime | None
    own_faults: int = 0
    size: int = 0
    line: str | None = None  # An ordered delivery is the head of this line.
    is_sole: bool = False  # It is its event's only delivery, and nothing has revised it.
    bucket: int = 0


class Decision(NamedTuple):
    """What becomes of a running delivery."""

    status: Status
    error: str | None = None
    wait: float = 0.0  # A PENDING delivery is due again after this many seconds.
    reason: Reason | None = None  # A FAILED delivery has one.
    counter: Literal["failures", "crashes", "ownFaults"] | None = None


DONE = Decision(Status.DONE)
HAND_BACK = Decision(Status.PENDING)


def slots_for(size: int, worker_bytes: int, worker_slots: int) -> int:
    """A delivery takes a slot for each slot's share of a worker's bytes, and at least one."""
    return min(worker_slots, max(1, math.ceil(size * worker_slots / worker_bytes)))


def time_prefix(time: datetime) -> str:
    """Tokens, and so delivery ids, made at or after `time` sort at or after this."""
    return f"{max(0, round(time.timestamp() * 1000)):012x}"


def new_token(now: datetime) -> str:
    return time_prefix(now) + os.urandom(6).hex()


def identity(origin: str, document_id: Any) -> str:
    """Name an event document for ever. Its `_id` alone may return once retention removed it."""
    return origin + hashlib.blake2b(id_bytes(document_id), digest_size=8).hexdigest()


def id_bytes(document_id: Any) -> bytes:
    """A producer may use any `_id`, also one that Python cannot hash."""
    if isinstance(document_id, ObjectId):
        return document_id.binary
    return bson.encode({"": document_id})


def can_address(value: Any) -> bool:
    """A value with invalid UTF-8 can be read, but no query can name it."""
    try:
        id_bytes(value)
    except (bson.errors.BSONError, UnicodeError):
        return False
    return True


def delivery_id(event_identity: str, endpoint_id: str) -> str:
    return f"{event_identity}-{endpoint_id}"


def attempt_id(delivery: str, number: int) -> str:
    return f"{delivery}-{number:08d}"


def attempt_ids(delivery: str, count: int) -> list[str]:
    """Return all that may be stored. Number 0 holds the result that a task has committed."""
    return [attempt_id(delivery, n) for n in range(0 if digests_in(delivery) else 1, count + 1)]


def crashed_too_often(limit: int) -> str:
    return (
        f"its process crashed or vanished during {limit} attempts (OUTBOX_MAX_CRASHES): "
        "find the cause, then replay it"
    )


def is_transform_failure(error: str | None) -> bool:
    return error is not None and error.startswith(TRANSFORM_FAILED)
