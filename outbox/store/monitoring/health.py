"""How the endpoints are doing. Only the few that are not healthy are read."""

from datetime import datetime
from typing import NamedTuple

import pymongo

from outbox.model.endpoint import REFUSING_AFTER, State
from outbox.model.names import EVERY_TENANT, Status
from outbox.store.collections import (
    ABSENT,
    BY_ID,
    PRESENT,
    Collections,
    Document,
    among,
    in_batches,
)

_STOPPED = {"state": among([State.PAUSED, State.DISABLED])}
_REFUSING = {"refusals": {"$gte": REFUSING_AFTER}}
_HAS_PROBLEM = {"problem": PRESENT}
# The index `not_healthy` holds these endpoints, including those whose hold is over.
UNWELL: Document = {
    "$or": [_STOPPED, {"failures": PRESENT}, {"holdUntil": PRESENT}, _REFUSING, _HAS_PROBLEM]
}
_KEYS_PER_BATCH = 5000
_FULL_SEARCH_SECONDS = 300
_GROUPS = ("healthy", "failing", "refusing", "unsupported", "paused", "disabled")
_RANKS = {"unsupported": 0, "disabled": 0, "down": 0, "failing": 1, "refusing": 1, "paused": 2}


class EndpointName(NamedTuple):
    tenant: str
    name: str


class HealthQueries:
    """A tenant of None stands for all of them."""

    def __init__(self, collections: Collections) -> None:
        self._endpoints = collections.endpoints
        self._deliveries = collections.deliveries

    def counts(self, tenant: str | None, now: datetime) -> dict[str, int]:
        """Count endpoints by health. `failing` includes those that are down or backing off."""
        stages: list[Document] = [
            {"$match": _unwell(tenant, now)},
            {"$group": {"_id": _health(now), "n": {"$sum": 1}}},
        ]
        counts = dict.fromkeys(_GROUPS, 0)
        for row in self._endpoints.aggregate(stages, hint="not_healthy"):
            counts["failing" if row["_id"] == "down" else row["_id"]] += row["n"]
        total = self._endpoints.count_documents(_of(tenant), hint="tenant" if tenant else BY_ID)
        return counts | {"healthy": max(0, total - sum(counts.values()))}

    def worst(
        self, tenant: str | None, now: datetime, limit: int, *, shared: bool
    ) -> list[EndpointName]:
        """Without `shared`, it leaves out the endpoints for every tenant."""
        position = {"$indexOfArray": [list(_RANKS), _health(now)]}
        rank = {"$arrayElemAt": [list(_RANKS.values()), position]}
        stages: list[Document] = [
            {"$match": _unwell(tenant, now)},
            {"$match": {} if shared else {"tenant": {"$ne": EVERY_TENANT}}},
            {"$project": {"tenant": 1, "name": 1, "rank": rank}},
            {"$sort": {"rank": 1, "tenant": 1, "name": 1}},
            {"$limit": limit},
        ]
        rows = self._endpoints.aggregate(stages, hint="not_healthy")
        return [EndpointName(row["tenant"], row["name"]) for row in rows]

    def with_problem(self, limit: int) -> list[str]:
        """Return the ids of endpoints on which a worker has noted why it cannot send."""
        found = self._endpoints.find(_HAS_PROBLEM, {"_id": 1}, limit=limit).hint("not_healthy")
        return [row["_id"] for row in found]

    def stuck_heads(self, tenant: str | None, *, quick: bool) -> list[Document]:
        """Find the deliveries that have failed, for good or not, and that others wait behind.

        No index holds just these, so it looks at the head of each key that has deliveries waiting.
        A `quick` search ends after one batch of keys.
        """
        stages: list[Document] = [
            {"$match": {"waitingIn": {"$gt": ""}}},
            {"$group": {"_id": "$waitingIn"}},
        ]
        if quick:
            stages.append({"$limit": _KEYS_PER_BATCH})
        blocks = {"status": Status.FAILED, "settleAt": ABSENT}
        retries = {"status": among([Status.PENDING, Status.CLAIMED]), "failures": {"$gt": 0}}
        fields = ["headOf", "endpoint", "status"]
        heads: list[Document] = []
        with pymongo.timeout(None if quick else _FULL_SEARCH_SECONDS):
            waiting = self._deliveries.aggregate(stages, hint="waiting")
            for rows in in_batches(waiting, _KEYS_PER_BATCH):
                lines = among(row["_id"] for row in rows)
                query = {"headOf": lines, "$or": [blocks, retries]} | _of(tenant)
                heads += self._deliveries.find(query, fields, hint="head")
        return heads

    def waiting_behind(self, delivery_id: str, cap: int) -> int:
        head = self._deliveries.find_one({"_id": delivery_id}, ["headOf"]) or {}
        if "headOf" not in head:
            return 0
        query = {"waitingIn": head["headOf"]}
        return self._deliveries.count_documents(query, limit=cap, hint="waiting")


def _of(tenant: str | None) -> Document:
    return {} if tenant is None else {"tenant": tenant}


def _unwell(tenant: str | None, now: datetime) -> Document:
    failing = [{"failures": {"$gt": 0}}, {"holdUntil": {"$gt": now}}]
    return _of(tenant) | {"$or": [_STOPPED, *failing, _REFUSING, _HAS_PROBLEM]}


def _health(now: datetime) -> Document:
    """This is `Endpoint.health` for the server to work out, and a test holds the two together."""
    cases = [
        ({"$in": ["$state", [State.PAUSED, State.DISABLED]]}, "$state"),
        ("$problem", "unsupported"),
        ("$probeAt", "down"),
        ({"$or": ["$failures", {"$gt": ["$holdUntil", now]}]}, "failing"),
    ]
    branches = [{"case": case, "then": health} for case, health in cases]
    return {"$switch": {"branches": branches, "default": "refusing"}}
