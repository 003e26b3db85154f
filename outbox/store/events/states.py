"""An event's state machine. Each transition is a conditional write, named with its condition.

from                    to                     transition                actor
-                       PENDING                an insert                 producer
-                       PENDING                publish_notices           poller
PENDING                 CLAIMED                claim_if_pending          poller
PENDING                 FAILED                 fail_if_pending           poller
a mistyped status       PENDING, FAILED        respell_or_fail_if_odd    poller
CLAIMED                 ROUTED, UNROUTED,      end_if_claimed            poller
                        FAILED, PENDING
CLAIMED                 ROUTED                 mark_routed_if_claimed    poller
CLAIMED                 PENDING                reset_if_expired          recovery
CLAIMED, ROUTED         DONE                   finish_if_untouched       worker, poller
ROUTED, DONE, FAILED    ROUTED, DONE, FAILED   set_status_if_unchanged   poller
UNROUTED                PENDING                reroute_if_unrouted       operator
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pymongo import UpdateMany, UpdateOne

from outbox.model.delivery import TOKEN_LENGTH
from outbox.model.event import PAYLOAD_ERASED
from outbox.model.ids import next_id
from outbox.model.names import DEFAULT_TENANT, SYSTEM_EXCHANGE, Status, bucket_of
from outbox.model.notices import Notice
from outbox.store.collections import (
    ABSENT,
    BY_ID,
    PRESENT,
    Collections,
    Document,
    Update,
    among,
    unset,
    update_and_read,
    update_each,
    write_ignoring_duplicates,
)
from outbox.store.shards import EventRef, Shards

# A claim takes these spellings directly. Any other is `ODD_STATUS`.
PENDING = ["PENDING", "pending", "Pending", "", None]
TO_ROUTE = {"status": among([*PENDING, Status.CLAIMED])}
# A partial index cannot say "not". So these conditions spell out every status but null, DONE,
# ROUTED and UNROUTED: the text around those three, and every other type by its BSON number.
_OTHER_STATUSES: list[Document] = [
    {"$lt": Status.DONE},
    {"$gt": Status.DONE, "$lt": Status.ROUTED},
    {"$gt": Status.ROUTED, "$lt": Status.UNROUTED},
    {"$gt": Status.UNROUTED},
    {"$type": [-1, 1, *range(3, 10), *range(11, 20), 127]},
]
ODD_STATUS = {"$or": [{"status": one | {"$nin": [*PENDING, *Status]}} for one in _OTHER_STATUSES]}
# These matched no binding. An event that filters stopped, or a notice, went nowhere on purpose.
UNBOUND = {
    "$or": [
        {"status": Status.UNROUTED, "filteredBy": None, "exchange": exchange}
        for exchange in (None, {"$lt": SYSTEM_EXCHANGE}, {"$gt": SYSTEM_EXCHANGE})
    ]
}
# The index `queue` holds these. MongoDB seeks in it only for a query that repeats one clause.
QUEUED = {"$or": [TO_ROUTE, *({"status": one} for one in _OTHER_STATUSES), *UNBOUND["$or"]]}
PAST_ROUTING = [Status.ROUTED, Status.DONE, Status.FAILED, Status.UNROUTED]
ORDER = [("seq", 1), ("_id", 1)]
DUPLICATE = "duplicate: an earlier event has the same eventId and tenant, so this one was not sent"
# A FAILED event with this field stays until it is replayed or discarded. The value says whether
# its notice has been published. Cancelled and expired deliveries make no dead letter.
DEAD_LETTER = "outbox.deadLetter"
UNANNOUNCED, ANNOUNCED = "unannounced", "announced"

_IS_PENDING = {"status": among(PENDING)}
_CLAIM_FIELDS = unset("claimToken", "claimExpiresAt")


class EventClaim(NamedTuple):
    """The right to route some events, which lasts from `now` to `until`."""

    token: str
    now: datetime
    until: datetime


class StatusChange(NamedTuple):
    revision: int  # The event had this revision when its deliveries were counted.
    status: Status
    error: str | None
    is_dead_letter: bool = False


class EventStates:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._events = collections.events

    def publish_notices(self, notices: Iterable[Notice], now: datetime) -> None:
        """A notice whose eventId is stored already is left out."""
        new = {"exchange": SYSTEM_EXCHANGE, "status": Status.PENDING, "createdAt": now}
        updates = [
            UpdateOne(
                {"eventId": event_id, "tenant": tenant},
                {"$setOnInsert": new | {"_id": next_id(), "routingKey": key, "payload": payload}},
                upsert=True,
                hint="event_id",
            )
            for tenant, event_id, key, payload in notices
        ]
        write_ignoring_duplicates(self._events, updates)

    def claim_if_pending(self, events: Sequence[EventRef], claim: EventClaim) -> None:
        self._update(events, _IS_PENDING, _to_claimed(claim))

    def claim_and_read_if_pending(self, event: EventRef, claim: EventClaim) -> list[Document]:
        for query in self._shards.event_writes([event]):
            if found := update_and_read(self._events, query | _IS_PENDING, _to_claimed(claim)):
                return found
        return []

    def fail_if_pending(
        self, events: Sequence[EventRef], error: str | None, claim: EventClaim
    ) -> None:
        """Without `error` only the status changes, for a document that has no room for more."""
        update = _to_rejected(error, claim) if error else {"$set": {"status": Status.FAILED}}
        self._update(events, _IS_PENDING, update)

    def respell_or_fail_if_odd(
        self, document_id: Any, error: str | None, claim: EventClaim
    ) -> None:
        update = _to_rejected(error, claim) if error else {"$set": {"status": Status.PENDING}}
        self._update([EventRef(document_id, "")], ODD_STATUS, update)

    def correct_key_if_claimed(self, event: EventRef, token: str) -> None:
        """The server spells a rare id differently. A duplicate raises DuplicateKeyError."""
        key = {"outbox.tenant": event.tenant, "outbox.bucket": bucket_of(event.tenant)}
        key |= {"outbox.eventId": event.event_id} if event.event_id else {}
        self._update([event], claimed(token), {"$set": key})

    def end_if_claimed(
        self,
        events: Sequence[EventRef],
        claim: EventClaim,
        status: Status,
        error: str | None = None,
        filtered_by: Sequence[str] = (),
    ) -> int:
        change: Document = {"status": status} | ({"lastError": error} if error else {})
        if filtered_by:
            change["filteredBy"] = filtered_by
        if status in (Status.UNROUTED, Status.FAILED):
            change |= {"finishedAt": claim.now, "retainFrom": claim.now}
        if status is Status.FAILED and error != PAYLOAD_ERASED:  # That one was withdrawn.
            change[DEAD_LETTER] = UNANNOUNCED
        removed = _CLAIM_FIELDS | (unset("outbox.eventId") if error == DUPLICATE else {})
        ended = self._update(events, claimed(claim.token), {"$set": change, "$unset": removed})
        if filtered_by and ended < len(events):  # A worker may have finished some of them already.
            finished = {"status": Status.DONE, "outbox.origin": claim.token}
            self._update(events, finished, {"$set": {"filteredBy": filtered_by}})
        return ended

    def mark_routed_if_claimed(self, events: Sequence[EventRef], tokens: Iterable[str]) -> None:
        """End first claims. An event that was claimed again may have another of the tokens."""
        query = {"status": Status.CLAIMED, "claimToken": among(tokens), "outbox.revision": 1}
        self._update(events, query, {"$set": {"status": Status.ROUTED}, "$unset": _CLAIM_FIELDS})

    def reset_if_expired(self, events: Sequence[EventRef], now: datetime) -> int:
        update = {"$set": {"status": Status.PENDING}, "$unset": _CLAIM_FIELDS}
        return self._update(events, expired(now), update)

    def finish_if_untouched(self, by_origin: Mapping[str, list[EventRef]], now: datetime) -> int:
        """Finish events whose only delivery has succeeded, if they were claimed just once."""
        untouched = {"status": among([Status.CLAIMED, Status.ROUTED]), "outbox.revision": 1}
        update = _to_status(Status.DONE, None, now)
        update["$unset"] |= _CLAIM_FIELDS
        return self._write(
            (events, {"outbox.origin": origin} | untouched, update)
            for origin, events in by_origin.items()
        )

    def set_status_if_unchanged(
        self, changes: Sequence[tuple[EventRef, StatusChange]], now: datetime
    ) -> bool:
        """Returns False if any event had changed."""
        groups: dict[StatusChange, list[EventRef]] = {}
        for event, change in changes:
            groups.setdefault(change, []).append(event)
        matched = self._write(
            (
                events,
                {"outbox.revision": revision, "status": among(PAST_ROUTING)},
                _to_status(status, error, now, is_dead_letter),
            )
            for (revision, status, error, is_dead_letter), events in groups.items()
        )
        return matched == len(changes)

    def reroute_if_unrouted(self, ids: Sequence[Any]) -> int:
        """Send events through today's bindings, and return how many that were."""
        update = {
            "$set": {"status": Status.PENDING},
            "$unset": unset("finishedAt", "retainFrom"),
            "$currentDate": {"outbox.reopenedAt": True},
        }
        events, reopened = self._events, 0
        for own in self._shards.located(events, {"_id": among(ids), "status": Status.UNROUTED}):
            # Ordered events go in turn, since one that is still UNROUTED does not hold its key.
            ordered = events.find(own | {"orderingKey": PRESENT}, ["_id"], sort=ORDER, hint=BY_ID)
            queries = [own | {"_id": among([row["_id"]])} for row in ordered]
            in_turn = [UpdateMany(query, update, hint=BY_ID) for query in queries]
            reopened += events.bulk_write(in_turn).matched_count if in_turn else 0
            reopened += update_each(events, [(own | {"orderingKey": ABSENT}, update)])
        return reopened

    def _update(self, events: Sequence[EventRef], query: Document, update: Update) -> int:
        return self._write([(events, query, update)])

    def _write(self, writes: Iterable[tuple[Sequence[EventRef], Document, Update]]) -> int:
        aimed = [
            (own | query, update)
            for events, query, update in writes
            for own in self._shards.event_writes(events)
        ]
        return update_each(self._events, aimed)


def claimed(token: str) -> Document:
    return {"status": Status.CLAIMED, "claimToken": token}


def expired(now: datetime) -> Document:
    """This also matches an event that a producer inserted as CLAIMED, with no expiry at all."""
    return {"status": Status.CLAIMED, "claimExpiresAt": {"$not": {"$gt": now}}}


def _to_claimed(claim: EventClaim) -> list[Document]:
    change = {
        "status": Status.CLAIMED,
        "claimToken": claim.token,
        "claimExpiresAt": claim.until,
        "outbox": _bookkeeping(claim, {"eventId": _EVENT_ID}),
    }
    outcome = ("lastError", "finishedAt", "retainFrom", "filteredBy")
    return [{"$set": change | dict.fromkeys(outcome, "$$REMOVE")}]


def _to_rejected(error: str, claim: EventClaim) -> list[Document]:
    change = {"status": Status.FAILED, "finishedAt": claim.now, "retainFrom": claim.now}
    ours = _bookkeeping(claim, {"deadLetter": UNANNOUNCED})
    return [{"$set": change | {"lastError": {"$literal": error}, "outbox": ours}}]


def _to_status(
    status: Status, error: str | None, now: datetime, is_dead_letter: bool = False
) -> Document:
    ended = None if status is Status.ROUTED else now
    fields = {"status": status, "lastError": error, "finishedAt": ended, "retainFrom": ended}
    fields[DEAD_LETTER] = ANNOUNCED if is_dead_letter else None  # Its deliveries have notices.
    update = {
        "$set": {name: value for name, value in fields.items() if value is not None},
        "$unset": unset(*(name for name, value in fields.items() if value is None)),
        "$inc": {"outbox.revision": 1},
    }
    return {operator: argument for operator, argument in update.items() if argument}


def _bookkeeping(claim: EventClaim, key: Document) -> Document:
    """An expression replaces the `outbox` field, where a bare document would be merged into it."""
    # A producer may have a field of its own that is called `outbox`.
    is_text = {"$eq": [{"$type": "$outbox.origin"}, "string"]}
    is_token = {
        "$regexMatch": {"input": "$outbox.origin", "regex": f"^[0-9a-f]{{{TOKEN_LENGTH}}}$"}
    }
    has_revision = {"$eq": [{"$type": "$outbox.revision"}, "int"]}
    claimed_before = {"$cond": [is_text, {"$and": [is_token, has_revision]}, False]}
    has_ended = {"$or": ["$finishedAt", "$retainFrom"]}
    was_routed = {"$or": [has_ended, "$outbox.reopenedAt"]}
    first = {"origin": claim.token, "receivedAt": claim.now, "revision": 1}
    later = {
        "origin": "$outbox.origin",
        "receivedAt": "$outbox.receivedAt",
        "reclaimedAt": {"$cond": [was_routed, "$outbox.reclaimedAt", claim.now]},
        "revision": {"$add": ["$outbox.revision", 1]},
        # Only a user's own write sets an event that has ended back to PENDING with these fields.
        "reopenedAt": {"$cond": [has_ended, claim.now, "$outbox.reopenedAt"]},
    }
    key = {"tenant": "$$tenant", "bucket": {"$toHashedIndexKey": "$$tenant"}} | key
    ours = {"$cond": [claimed_before, key | later, key | first]}
    return {"$let": {"vars": {"tenant": _TENANT}, "in": ours}}


def _as_text(field: str, default: str) -> Document:
    """`$convert` would not do: for a UUID it fails the write in spite of `onError`."""
    value = {"$cond": [{"$eq": [{"$ifNull": [field, ""]}, ""]}, default, field]}
    plain = {"$in": [{"$type": "$$value"}, ["string", "objectId", "int", "long", "double"]]}
    text = {"$cond": [plain, {"$toString": "$$value"}, "$$REMOVE"]}
    return {"$let": {"vars": {"value": value}, "in": text}}


_TENANT_TEXT = _as_text("$tenant", DEFAULT_TENANT)
# A tenant that the server cannot spell, such as a UUID, is left for `correct_key_if_claimed`.
# Until then the event is nobody's, so that no other tenant can read it.
_TENANT = {"$ifNull": [_TENANT_TEXT, ""]}
_EVENT_ID = {"$cond": [_TENANT_TEXT, _as_text("$eventId", "$_id"), "$$REMOVE"]}
