"""Names that the stored documents and the public surface agree on."""

import hashlib
import re
import struct
from enum import StrEnum

from outbox.errors import InvalidInput

DEFAULT_PREFIX = "outbox_"
DEFAULT_TENANT = "default"
DEFAULT_EXCHANGE = "events"
# Carries the outbox's own events, apart from `events` so that a `#` binding does not get them.
SYSTEM_EXCHANGE = "outbox.system"
# On that exchange, this key followed by an endpoint's id reaches that endpoint alone.
TEST_KEY_PREFIX = "outbox.test."
EXAMPLE_HEADER = "outbox-example-of"  # It names the event type whose example a test carries.
# The ids of the events that sources make start so.
SOURCE_ID_PREFIX = "outbox:"
TASK_ID_MARK = "-0b0c-8a5c-"  # The UUIDs of enqueued tasks have these second and third groups.
# An event with one of these ids would keep a source's event, a notice or a task from being stored.
RESERVED_ID = re.compile(rf"^{SOURCE_ID_PREFIX}|^outbox-[a-z]+-[0-9a-f]{{24}}|{TASK_ID_MARK}")
# Owns the handlers that the deployment declares for the events of every tenant.
EVERY_TENANT = "*"

LOWEST_BUCKET = -(2**63)
_BSON_TEXT = 15  # This is the place of text in the order of BSON types.

MAX_NAME = 128
_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_NAME - 1}}}")


class Status(StrEnum):
    """Of an event. A delivery is never `ROUTED` or `UNROUTED`."""

    PENDING = "PENDING"
    CLAIMED = "CLAIMED"
    ROUTED = "ROUTED"
    DONE = "DONE"
    FAILED = "FAILED"
    UNROUTED = "UNROUTED"


def bucket_of(tenant: str) -> int:
    """MongoDB's own hash of the name, so that the server and a hashed shard key agree with us.

    What all tenants share has the lowest bucket, which lies on the database's primary shard. So
    has the default tenant, since a handler may pass from it to every tenant with its deliveries.
    """
    if tenant in (EVERY_TENANT, DEFAULT_TENANT):
        return LOWEST_BUCKET
    text = tenant.encode() + b"\0"
    digest = hashlib.md5(struct.pack("<3i", 0, _BSON_TEXT, len(text)) + text, usedforsecurity=False)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def range_of(bucket: int, ranges: int) -> int:
    """Which of so many equal ranges a bucket lies in."""
    return (bucket - LOWEST_BUCKET) * ranges >> 64


def partition_of(tenant: str, partitions: int) -> int:
    """The partition, and so the slot of the poll lease, that a tenant belongs to."""
    return range_of(bucket_of(tenant), partitions)


def check_name(what: str, name: object) -> str:
    """Return `name` if it can name a tenant, an exchange or an endpoint."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{what} {name!r:.200} is not a valid name: use 1 to {MAX_NAME} letters, digits, "
            "'_', '.' and '-', and start with a letter, a digit or '_'"
        )
    return name
