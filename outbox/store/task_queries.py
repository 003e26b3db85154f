"""Finding and counting enqueued tasks. One that is not yet routed is only an event."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import chain
from typing import cast

from bson import Regex

from outbox.model.names import EVERY_TENANT, Status
from outbox.model.tasks import TASKS_EXCHANGE, TaskState
from outbox.store.collections import BY_ID, Collections, Document, among, ids_under
from outbox.store.deliveries.rows import DeliveryRow, of_events
from outbox.store.events.browse import owned_by
from outbox.store.events.states import PENDING
from outbox.store.paging import Position, RowPage, TextScan, bad_cursor, walk

# MongoDB merges this many ranges of an index in order, and sorts in memory beyond.
_MERGEABLE = 200
_OURS = {"exchange": TASKS_EXCHANGE}


def _state(now: datetime) -> Document:
    """The state of a delivery's task, as MongoDB computes it."""
    cases = [
        ({"$eq": ["$status", Status.DONE]}, "succeeded"),
        ({"$eq": ["$reason", "cancelled"]}, "cancelled"),
        ({"$eq": ["$status", Status.FAILED]}, "failed"),
        ("$run", "running"),
        ({"$gt": ["$dueAt", now]}, "scheduled"),
    ]
    branches = [{"case": case, "then": state} for case, state in cases]
    return {"$switch": {"branches": branches, "default": "waiting"}}


def _fields(now: datetime) -> Document:
    return dict.fromkeys(DeliveryRow.__annotations__, 1) | {"state": _state(now)}


class TaskQueries:
    def __init__(self, collections: Collections) -> None:
        self._events, self._deliveries = collections.events, collections.deliveries
        self._attempts = collections.attempts

    def events_of(self, tenant: str, task_id: str) -> list[Document]:
        """Find the event with this id, and those that descend from it, without their payloads."""
        return [
            row
            for ids in (task_id, ids_under(task_id))
            for row in self._events.find(
                {"eventId": ids} | _OURS | owned_by(tenant), {"payload": 0}, hint="event_id"
            )
        ]

    def deliveries_of(self, identities: Collection[str], now: datetime) -> list[Document]:
        """Each row has the further field `state`, as in `page`."""
        return list(self._deliveries.find(of_events(identities), _fields(now), hint=BY_ID))

    def page(
        self,
        endpoint_ids: Sequence[str],
        tenant: str,
        name: str | None,
        status: Status | None,
        state: TaskState | None,
        now: datetime,
        after: Position | None,
        limit: int,
    ) -> RowPage[Document]:
        if after and not isinstance(after[0], str):
            raise bad_cursor()
        is_open = status not in (None, Status.DONE)
        ids = self._endpoints_with(endpoint_ids, status) if is_open else endpoint_ids
        equal: Document = {"endpoint": among(ids)} | ({"status": status} if is_open else {})
        scan = TextScan(self._deliveries, "open" if is_open else "endpoint", equal, ("_id",))
        if len(ids) > _MERGEABLE and not is_open:
            scan = TextScan(self._deliveries, BY_ID, {}, ("_id",))
        query = equal | ({"$expr": {"$eq": [_state(now), state]}} if state else {})
        query |= {} if tenant == EVERY_TENANT else {"tenant": tenant}
        query |= {} if name is None else {"routingKey": name}
        return walk([scan], query, _fields(now), after, limit, round_cursor=lambda edge: edge)

    def count_attempts(self, delivery_ids: Collection[str]) -> Counter[str]:
        """A delivery's own count includes the claims that were handed back unused."""
        ids = {"$in": [Regex(f"^{id_}-0*[1-9]") for id_ in delivery_ids]}
        found = self._attempts.find({"_id": ids}, ["_id"], hint=BY_ID)
        return Counter(row["_id"].rpartition("-")[0] for row in found)

    def count_open(
        self, endpoint_ids: Sequence[str], now: datetime, cap: int
    ) -> Counter[tuple[str, str, str | None]]:
        """Count by name, state and endpoint all that have not succeeded. Each read has the cap."""
        unrouted = {"$cond": [{"$gt": ["$notBefore", now]}, "scheduled", "waiting"]}
        stages = _counting({"status": among(PENDING)}, _OURS, unrouted, cap)
        cursors = [self._events.aggregate(stages, hint="queue")]
        for status in (Status.PENDING, Status.CLAIMED, Status.FAILED):
            for id_ in self._endpoints_with(endpoint_ids, status):
                stages = _counting({"status": status, "endpoint": id_}, {}, _state(now), cap)
                cursors.append(self._deliveries.aggregate(stages, hint="open"))
        counts: Counter[tuple[str, str, str | None]] = Counter()
        for row in chain(*cursors):
            counts[cast(tuple[str, str, str | None], tuple(row["_id"]))] += row["count"]
        return counts

    def _endpoints_with(self, ids: Sequence[str], status: Status | None) -> list[str]:
        stages: list[Document] = [
            {"$match": {"status": status, "endpoint": among(ids)}},
            {"$group": {"_id": "$endpoint"}},
        ]
        return [row["_id"] for row in self._deliveries.aggregate(stages, hint="open")]


def _counting(indexed: Document, rest: Document, state: Document, cap: int) -> list[Document]:
    group = {"_id": ["$routingKey", state, "$endpoint"], "count": {"$sum": 1}}
    return [{"$match": indexed}, {"$limit": cap}, {"$match": rest}, {"$group": group}]
