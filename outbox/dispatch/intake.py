"""Claiming events, and sorting out those that may not be routed: malformed, or out of turn."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from bson import Binary, Decimal128, ObjectId
from pymongo.errors import DuplicateKeyError

from outbox.errors import InvalidEvent
from outbox.model.delivery import id_bytes, identity, new_token
from outbox.model.event import ordering_key_of, parse_event
from outbox.model.names import Status
from outbox.model.reply import storable
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.deliveries.rows import Routable
from outbox.store.events.states import DUPLICATE, EventClaim

_MAX_INT64 = 2**63 - 1
_DECIMAL_DIGITS = 34
# Exactly as `read_key` spells them.
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
_OBJECT_ID = re.compile(r"[0-9a-f]{24}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Intake(NamedTuple):
    claim: EventClaim
    claimed: int
    routable: list[Routable]  # in routing order
    more: bool  # more events may be waiting


@dataclass(slots=True)
class BlockedKeys:
    """Ordering keys that wait for a claimed or stuck event, each until a monotonic time."""

    until: dict[str, float] = field(default_factory=dict)

    def current(self) -> list[Any]:
        self.until = {key: at for key, at in self.until.items() if at > time.monotonic()}
        return _spellings(set(self.until))


def take_in(
    store: Store, settings: Settings, blocked: BlockedKeys, now: datetime, limit: int
) -> Intake:
    claim = EventClaim(new_token(now), now, now + timedelta(seconds=settings.claim_timeout))
    ids, documents, more = store.event_claimer.claim(claim, limit, blocked.current())
    if not ids:
        return Intake(claim, 0, [], more)
    found: dict[bytes, Routable] = {}
    malformed: dict[str, list[Any]] = defaultdict(list)
    for document in documents:
        try:
            found[id_bytes(document["_id"])] = _read(store, settings, document, claim.token)
        except InvalidEvent as error:
            malformed[storable(str(error))].append(document["_id"])
    for problem, document_ids in malformed.items():
        rejected = store.events.end_if_claimed(document_ids, claim, Status.FAILED, problem)
        store.stats.count("events", rejected, outcome="malformed")
    claimed = len(found) + sum(map(len, malformed.values()))
    routable = [found[key] for key in map(id_bytes, ids) if key in found]
    in_turn = _in_turn(store, settings, blocked, routable, claim)
    return Intake(claim, claimed, in_turn, more or len(in_turn) < len(routable))


def _read(store: Store, settings: Settings, document: Document, token: str) -> Routable:
    event = parse_event(document, max_payload=settings.max_payload)
    ours = document["outbox"]
    if (ours["tenant"], ours.get("eventId")) != (event.tenant, event.event_id):
        try:
            store.events.correct_key_if_claimed(
                document["_id"], token, event.tenant, event.event_id
            )
        except DuplicateKeyError:
            raise InvalidEvent(DUPLICATE) from None
    return Routable(
        document["_id"],
        identity(ours["origin"], document["_id"]),
        document.get("seq"),
        ours["revision"] == 1,
        event.event_id,
        event.tenant,
        event.exchange,
        event.routing_key,
        event.ordering_key,
        event.not_before,
        event.expires_at,
    )


def _in_turn(
    store: Store,
    settings: Settings,
    blocked: BlockedKeys,
    routable: list[Routable],
    claim: EventClaim,
) -> list[Routable]:
    """Release each event that an earlier, unrouted one with its ordering key must go before.

    That one may be claimed by a leader that died, or have been committed during our search.
    """
    keyed = {id_bytes(item.document_id): item for item in routable if item.ordering_key is not None}
    if not keyed:
        return routable
    keys = {item.ordering_key for item in keyed.values() if item.ordering_key is not None}
    cleared: list[Routable] = []
    stopped: set[str | None] = set()
    for row in store.event_queries.unrouted_in_order(_spellings(keys), len(keyed)):
        key = ordering_key_of(row)
        if row.get("claimToken") != claim.token:
            stopped.add(key)
            lasting = row.get("status") == Status.CLAIMED or store.event_claimer.is_stuck(
                row["_id"]
            )
            if key is not None and lasting:
                blocked.until[key] = time.monotonic() + settings.poll_interval
        elif key not in stopped and (item := keyed.pop(id_bytes(row["_id"]), None)):
            cleared.append(item)
    store.events.end_if_claimed(
        [item.document_id for item in keyed.values()], claim, Status.PENDING
    )
    return [item for item in routable if item.ordering_key is None] + cleared


def _spellings(keys: set[str]) -> list[Any]:
    """A raw insert may give a key as a number, an ObjectId or a UUID."""
    return [*keys, *(typed for key in keys for typed in _typed(key))]


def _typed(key: str) -> Iterator[Any]:
    if _WHOLE_NUMBER.fullmatch(key):
        if abs(number := int(key)) <= _MAX_INT64:
            yield number
        elif len(key.strip("-0")) <= _DECIMAL_DIGITS:
            yield Decimal128(key)
    if _OBJECT_ID.fullmatch(key):
        yield ObjectId(key)
    elif _UUID.fullmatch(key):
        yield Binary.from_uuid(UUID(key))
