"""Finding events. Producers wrote them, so any field may be missing or of any type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from bson import MinKey, ObjectId

from outbox.model.fields import key_spellings, tenant_spellings
from outbox.model.names import EVERY_TENANT, SYSTEM_EXCHANGE, Status
from outbox.store.collections import ABSENT, BY_ID, PRESENT, Collections, Document, among
from outbox.store.events.queue import BY_TURN, scan_queue
from outbox.store.events.states import PENDING
from outbox.store.key_order import in_key_order
from outbox.store.paging import Found, Position, Scan, bad_cursor, walk

ERASED_AT = "payloadErasedAt"

_RECEIVED = "outbox.receivedAt"
_BY_TIME = (_RECEIVED, "_id")
_SHOWN = (
    *("eventId", "tenant", "exchange", "routingKey", "orderingKey", "status", "outbox", "seq"),
    *("createdAt", "notBefore", "expiresAt", "finishedAt", "lastError"),
    *("byTenant", "filteredBy", ERASED_AT),
)
_SUMMARY = dict.fromkeys(_SHOWN, 1)


@dataclass(frozen=True, slots=True)
class EventFilter:
    tenant: str
    status: Status | None = None
    routing_key: str | None = None
    ordering_key: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    notices: bool = True  # False leaves out the outbox's own events that are UNROUTED.
    exchange: str | None = None


class EventBrowser:
    def __init__(self, collections: Collections) -> None:
        self._events = collections.events

    def get(self, tenant: str, document_id: Any, *, whole: bool) -> Document | None:
        query = {"_id": {"$eq": document_id}} | owned_by(tenant)
        return self._events.find_one(query, None if whole else _SUMMARY, hint=BY_ID)

    def whole(self, ids: Sequence[Any]) -> Iterator[Document]:
        """Stream the events with their bodies, newest first."""
        return self._events.find({"_id": among(ids)}, sort=[("_id", -1)], hint=BY_ID)

    def matching(self, ids: Sequence[Any], wanted: EventFilter) -> list[Document]:
        query = {"_id": among(ids)} | _all_conditions(wanted)
        return list(self._events.find(query, _SUMMARY, hint=BY_ID))

    def erased_among(self, ids: Sequence[Any]) -> list[Any]:
        query = {"_id": among(ids), ERASED_AT: PRESENT}
        return [row["_id"] for row in self._events.find(query, {"_id": 1}, hint=BY_ID)]

    def published_by_token(self, tenant: str, event_ids: Sequence[str]) -> set[str]:
        """Return those of these ids under which a token of the tenant has published."""
        query = {"eventId": among(event_ids) | {"$gt": ""}, "tenant": tenant, "byTenant": True}
        found = self._events.find(query, ["eventId"]) if event_ids else ()
        return {row["eventId"] for row in found}

    def with_event_id(self, event_id: str, wanted: EventFilter) -> list[Document]:
        """The event that holds the id comes first, then unclaimed ones and duplicates."""
        spellings = key_spellings(event_id)
        keyless = {"outbox.eventId": ABSENT}
        searches: list[tuple[str, Document]] = [
            ("event_id", keyless | {"eventId": event_id}),
            *(
                ("event_id", keyless | {"eventId": {"$eq": number, "$type": "number"}})
                for number in spellings
                if isinstance(number, int)
            ),
            (BY_ID, keyless | {"_id": among(spellings), "eventId": among([None, ""])}),
        ]
        query = _all_conditions(wanted)
        others = [
            row
            for index, search in searches
            for row in self._events.find(search | query, _SUMMARY, hint=index)
        ]
        # This search is last, or an event that is claimed meanwhile would be missed by all.
        keyed = list(self._events.find({"outbox.eventId": event_id} | query, _SUMMARY, hint="key"))
        ids = [row["_id"] for row in keyed]
        return keyed + [row for row in others if row["_id"] not in ids]

    def page(self, wanted: EventFilter, cursor: Position | None, limit: int) -> Found:
        """Unclaimed events come first. A position starts with the number of its part."""
        first, *after = cursor or [0]
        parts = _parts(wanted)
        if type(first) is not int or not 0 <= first < len(parts):
            raise bad_cursor()
        rows: list[Document] = []
        for number in range(first, len(parts)):
            if len(rows) == limit:
                return Found(rows, [number])
            walk_part = self._walk_queue if parts[number] == BY_TURN else self._walk_by_time
            found = walk_part(wanted, after or None, limit - len(rows))
            rows += found.rows
            if found.next:
                return Found(rows, [number, *found.next])
            after = []
        return Found(rows, None)

    def unrouted(self, wanted: EventFilter, size: int) -> Iterator[list[Document]]:
        """Yield the matching UNROUTED events, in the order of publishing."""
        query = _all_conditions(wanted) | {"status": Status.UNROUTED, _RECEIVED: PRESENT}
        for rows in in_key_order(self._events.find(query, ["seq"], hint="troubled"), "_id", size):
            yield self.matching([row["_id"] for row in rows], wanted)

    def _by_time(self, wanted: EventFilter) -> tuple[list[Scan], Document]:
        query = _keys(wanted)
        if wanted.tenant != EVERY_TENANT:
            query["outbox.tenant"] = wanted.tenant
        if wanted.status:
            query["status"] = wanted.status
        query |= _without_notices(wanted)
        indexes = {"routingKey": "routing_key", "outbox.tenant": "tenant"}
        if wanted.status in (Status.FAILED, Status.ROUTED, Status.UNROUTED):
            indexes["status"] = "troubled"
        scans = [
            Scan(self._events, index, {name: query[name]}, _BY_TIME)
            for name, index in indexes.items()
            if name in query
        ]
        if "orderingKey" in query:
            # Most keys have one spelling. For a mixture, the other indexes must do.
            spellings = key_spellings(wanted.ordering_key or "")
            if len(spellings) > 1:
                spellings = [key for key in spellings if self._has_ordering_key(key)] or [""]
            if len(spellings) == 1:
                query["orderingKey"] = spellings[0] or query["orderingKey"]
                equal = {"orderingKey": spellings[0]}
                scans.insert(0, Scan(self._events, "ordering_key", equal, _BY_TIME))
        return scans or [Scan(self._events, "received", {}, _BY_TIME)], query

    def _has_ordering_key(self, key: Any) -> bool:
        query = {"orderingKey": key, _RECEIVED: PRESENT}
        return self._events.find_one(query, {"_id": 1}, hint="ordering_key") is not None

    def _walk_queue(self, wanted: EventFilter, after: Position | None, limit: int) -> Found:
        statuses = [Status.CLAIMED] if wanted.status is Status.CLAIMED else PENDING
        scan = scan_queue(self._events, statuses, wanted.tenant, wanted.routing_key)
        query = owned_by(wanted.tenant) | _keys(wanted) | _period(wanted)
        query |= {} if wanted.status else {_RECEIVED: ABSENT}
        return walk([scan], query, _SUMMARY, after, limit, round_cursor=_round_cursor_turn)

    def _walk_by_time(self, wanted: EventFilter, after: Position | None, limit: int) -> Found:
        scans, query = self._by_time(wanted)
        floor, ceiling = _time_bounds(wanted)
        if after and not isinstance(after[0], datetime):
            raise bad_cursor()
        if not after or (ceiling and after[0] >= ceiling[0]):
            after = ceiling
        if floor and after and (after[0] < floor[0] or after == floor):
            return Found([], None)
        return walk(
            scans, query, _SUMMARY, after, limit, floor=floor, round_cursor=_round_cursor_time
        )


def _parts(wanted: EventFilter) -> list[tuple[str, str]]:
    """The order of each part of a listing. An event has a time only once it has been claimed."""
    if wanted.status in (Status.PENDING, Status.CLAIMED):
        return [BY_TURN]
    return [_BY_TIME] if wanted.status or wanted.until else [BY_TURN, _BY_TIME]


def _time_bounds(wanted: EventFilter) -> tuple[Position | None, Position | None]:
    floor, ceiling = ([time, MinKey()] if time else None for time in (wanted.since, wanted.until))
    return floor, ceiling


def _round_cursor_time(position: Position) -> Position:
    return [position[0], MinKey()]


def _round_cursor_turn(position: Position) -> Position | None:
    seq, document_id = position
    if seq is not None:
        return None if isinstance(seq, list | dict | str) else [seq, MinKey()]
    if isinstance(document_id, ObjectId):
        return [None, ObjectId.from_datetime(document_id.generation_time)]
    return None


def owned_by(tenant: str) -> Document:
    if tenant == EVERY_TENANT:
        return {}
    given = among(tenant_spellings(tenant))
    # An array matches each of its items, and must not show one event to several tenants.
    as_given = {"tenant": given | {"$not": {"$type": "array"}}}
    unclaimed, unspelt = as_given | {_RECEIVED: ABSENT}, as_given | {"outbox.tenant": ""}
    return {"$or": [{"outbox.tenant": tenant, _RECEIVED: PRESENT}, unclaimed, unspelt]}


def _all_conditions(wanted: EventFilter) -> Document:
    query = owned_by(wanted.tenant) | _keys(wanted) | _period(wanted)
    if wanted.status:
        query["status"] = among(PENDING) if wanted.status is Status.PENDING else wanted.status
    return query if wanted.notices else {"$and": [query, _without_notices(wanted)]}


def _without_notices(wanted: EventFilter) -> Document:
    unrouted_notice = {"exchange": SYSTEM_EXCHANGE, "status": Status.UNROUTED}
    return {} if wanted.notices else {"$nor": [unrouted_notice]}


def _keys(wanted: EventFilter) -> Document:
    query: Document = {"exchange": wanted.exchange} if wanted.exchange else {}
    if wanted.routing_key is not None:
        query["routingKey"] = wanted.routing_key
    if wanted.ordering_key is not None:
        query["orderingKey"] = among(key_spellings(wanted.ordering_key))
    return query


def _period(wanted: EventFilter) -> Document:
    """An event that is not yet claimed has no time, and counts as later than any."""
    if wanted.until:
        since = {"$gte": wanted.since} if wanted.since else {}
        return {"$and": [{_RECEIVED: since | {"$lt": wanted.until}}]}
    return {"$nor": [{_RECEIVED: {"$lt": wanted.since}}]} if wanted.since else {}
