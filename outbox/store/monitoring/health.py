"""How the endpoints are doing. Only the few that are not healthy are read."""

from datetime import datetime
from typing import NamedTuple

from outbox.model.endpoint import State
from outbox.store.collections import BY_ID, PRESENT, Collections, Document, among

_STOPPED = {"state": among([State.PAUSED, State.DISABLED])}
# The index `unwell` holds these endpoints, including those whose hold is over.
UNWELL: Document = {"$or": [_STOPPED, {"failures": PRESENT}, {"holdUntil": PRESENT}]}


class EndpointName(NamedTuple):
    tenant: str
    name: str


class EndpointHealth:
    """A tenant of None stands for all of them."""

    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints

    def counts(self, tenant: str | None, now: datetime) -> dict[str, int]:
        """How many endpoints are `healthy`, `failing`, `paused` and `disabled`."""
        health = {"$cond": [{"$eq": ["$state", State.ACTIVE]}, "failing", "$state"]}
        stages = [*_unwell(tenant, now), {"$group": {"_id": health, "n": {"$sum": 1}}}]
        counts = {row["_id"]: row["n"] for row in self._endpoints.aggregate(stages, hint="unwell")}
        index = BY_ID if tenant is None else "tenant"
        total = self._endpoints.count_documents(_of(tenant), hint=index)
        healthy = max(0, total - sum(counts.values()))
        return {"healthy": healthy, "failing": 0, "paused": 0, "disabled": 0} | counts

    def worst(self, tenant: str | None, now: datetime, limit: int) -> list[EndpointName]:
        branches = [
            {"case": {"$eq": ["$state", State.PAUSED]}, "then": 2},
            {"case": {"$or": [{"$eq": ["$state", State.DISABLED]}, "$probeAt"]}, "then": 0},
        ]
        rank = {"$switch": {"branches": branches, "default": 1}}
        stages: list[Document] = [
            *_unwell(tenant, now),
            {"$project": {"tenant": 1, "name": 1, "rank": rank}},
            {"$sort": {"rank": 1, "tenant": 1, "name": 1}},
            {"$limit": limit},
        ]
        rows = self._endpoints.aggregate(stages, hint="unwell")
        return [EndpointName(row["tenant"], row["name"]) for row in rows]


def _of(tenant: str | None) -> Document:
    return {} if tenant is None else {"tenant": tenant}


def _unwell(tenant: str | None, now: datetime) -> list[Document]:
    still = [_STOPPED, {"failures": {"$gt": 0}}, {"holdUntil": {"$gt": now}}]
    return [{"$match": _of(tenant) | {"$or": still}}]
