"""The leader's side of deliveries: creating them, finding the due ones and claiming them."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pymongo.errors import BulkWriteError, PyMongoError

from outbox.model.delivery import Claim, Reason, delivery_id
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.store import transitions
from outbox.store.collections import (
    ABSENT,
    BY_ID,
    PRESENT,
    Collections,
    Document,
    among,
    duplicates_in,
    unset,
)


class Routable(NamedTuple):
    """A claimed event, without its body."""

    document_id: Any
    identity: str
    seq: Any
    first_claim: bool
    event_id: str
    tenant: str
    exchange: str
    routing_key: str
    ordering_key: str | None
    not_before: datetime | None
    expires_at: datetime | None


class Outstanding(NamedTuple):
    endpoint_id: str
    worker: str | None
    claims: int


def new_delivery(event: Routable, endpoint_id: str, now: datetime, *, sole: bool) -> Document:
    due = max(now, event.not_before or now)
    document: Document = {
        "_id": delivery_id(event.identity, endpoint_id),
        "event": event.document_id,
        "eventId": event.event_id,
        "tenant": event.tenant,
        "routingKey": event.routing_key,
        "endpoint": endpoint_id,
        "status": "PENDING",
        "createdAt": now,
        "dueAt": due,
        "attempts": 0,
    }
    if sole:
        document["sole"] = True
    if event.expires_at:
        document["expiresAt"] = event.expires_at
    if event.exchange == SYSTEM_EXCHANGE:
        document["system"] = True
    if event.ordering_key is not None:
        line = f"{endpoint_id}:{event.tenant}:{event.ordering_key}"
        document |= {"line": line, "waitingIn": line, "seq": event.seq, "settleAt": now}
    elif due > now:
        document["wakeAt"] = due
    else:
        document["readyFor"] = endpoint_id
    return document


def is_ready(document: Document) -> bool:
    return "readyFor" in document


def claim_new(document: Document, token: str, until: datetime) -> Claim:
    """Let a ready delivery be inserted as claimed, which saves a write."""
    del document["readyFor"]
    document.update(status="CLAIMED", attempts=1, claimTokens=[token], claimExpiresAt=until)
    return Claim(document["eventId"], document["_id"], token)


class Deliveries:
    def __init__(self, collections: Collections) -> None:
        self._deliveries = collections.deliveries

    def insert(self, documents: Sequence[Document]) -> set[str]:
        """Insert those that do not exist yet, and return the ids of the others.

        Ordered ones go strictly in turn, so a crash never leaves a later one without an earlier.
        """
        existing: set[str] = set()
        while documents:
            in_turn = any("line" in document for document in documents)
            try:
                self._deliveries.insert_many(documents, ordered=in_turn)
                break
            except BulkWriteError as error:
                positions = duplicates_in(error)
                existing.update(documents[position]["_id"] for position in positions)
                rest = documents[max(positions) + 1 :] if in_turn else []
                query = {"_id": among(document["_id"] for document in rest)}
                existing.update(self._deliveries.distinct("_id", query))
                documents = [document for document in rest if document["_id"] not in existing]
        return existing

    def resettle(self, ids: Iterable[str], now: datetime) -> None:
        update = {"$set": {"settleAt": now}, "$inc": {"revision": 1}}
        self._deliveries.update_many({"_id": among(ids)}, update, hint=BY_ID)

    def wake(self, now: datetime, limit: int) -> int:
        """Move deliveries whose time has come into their endpoint's ready queue."""
        due = {"wakeAt": {"$lte": now}}
        if ids := self._ids(due, "later", limit):
            move = {"$set": {"readyFor": "$endpoint", "wakeAt": "$$REMOVE"}}
            self._deliveries.update_many({"_id": among(ids)} | due, [move], hint=BY_ID)
        return len(ids)

    def outstanding(self) -> list[Outstanding]:
        groups = self._deliveries.aggregate(
            [
                {"$match": {"claimExpiresAt": {"$gte": datetime.min}}},  # noqa: DTZ901
                {"$group": {"_id": ["$endpoint", "$worker"], "claims": {"$sum": 1}}},
            ],
            hint="claimed",
            batchSize=100_000,
        )
        return [Outstanding(group["_id"][0], group["_id"][1], group["claims"]) for group in groups]

    def open_claims(self) -> int:
        return sum(group.claims for group in self.outstanding())

    def ready(
        self, after: str, through: str | None, skip: Collection[str], limit: int
    ) -> list[tuple[str, str]]:
        """(endpoint id, delivery id) by endpoint, oldest first, from the index alone."""
        endpoints: Document = {"$gt": after}
        if through is not None:
            endpoints["$lte"] = through
        if skip:
            endpoints["$nin"] = list(skip)
        found = self._deliveries.find(
            {"readyFor": endpoints},
            {"readyFor": 1},
            sort=[("readyFor", 1), ("dueAt", 1)],
            limit=limit,
            batch_size=limit,
        )
        return [(row["readyFor"], row["_id"]) for row in found.hint("ready")]

    def claim(self, ids: Sequence[str], token: str, until: datetime) -> list[Claim]:
        """Claim those of `ids` that are still ready."""
        try:
            self._deliveries.update_many(
                {"_id": among(ids), "status": Status.PENDING, "readyFor": PRESENT},
                {
                    "$set": {
                        "status": Status.CLAIMED,
                        "claimTokens": [token],
                        "claimExpiresAt": until,
                    },
                    "$unset": unset("readyFor"),
                    "$inc": {"attempts": 1},
                },
                hint=BY_ID,
            )
        except PyMongoError:
            # It may have got some way. Unread, those claims would have to wait for recovery.
            if not (claims := self._claimed(ids, token)):
                raise
            return claims
        return self._claimed(ids, token)

    def _claimed(self, ids: Sequence[str], token: str) -> list[Claim]:
        query = {"_id": among(ids), "claimTokens": token}
        found = self._deliveries.find(query, {"eventId": 1}, batch_size=len(ids) + 1).hint(BY_ID)
        event_ids = {row["_id"]: row["eventId"] for row in found}
        return [Claim(event_ids[id_], id_, token) for id_ in ids if id_ in event_ids]

    def release_unstarted(self, claims: Iterable[Claim], due: datetime) -> int:
        """Give claims back at no cost. One that a worker has started is left to that worker."""
        update = transitions.to_pending(due)
        return sum(
            self._deliveries.update_many(query, update, hint=BY_ID).matched_count
            for query in unstarted(claims)
        )

    def expire(self, now: datetime, limit: int) -> int:
        query = {"status": Status.PENDING, "expiresAt": {"$lte": now}}
        update = transitions.to_failed(now, Reason.EXPIRED, transitions.EXPIRED)
        return self._update_some(query, "expiry", limit, update)

    def fail_for_deleted_endpoint(self, endpoint_id: str, now: datetime, limit: int) -> int:
        query = {"endpoint": endpoint_id, "status": Status.PENDING}
        update = transitions.to_failed(now, Reason.UNSENDABLE, transitions.ENDPOINT_DELETED)
        return self._update_some(query, "endpoint", limit, update)

    def _update_some(self, query: Document, index: str, limit: int, update: Document) -> int:
        if ids := self._ids(query, index, limit):
            self._deliveries.update_many({"_id": among(ids)} | query, update, hint=BY_ID)
        return len(ids)

    def _ids(self, query: Document, index: str, limit: int) -> list[str]:
        found = self._deliveries.find(query, {"_id": 1}, limit=limit, batch_size=limit)
        return [row["_id"] for row in found.hint(index)]


def unstarted(claims: Iterable[Claim]) -> list[Document]:
    """Conditions, one for each token, for claims that their message may still start."""
    by_token: dict[str, list[str]] = {}
    for claim in claims:
        by_token.setdefault(claim.token, []).append(claim.delivery_id)
    return [
        {"_id": among(ids), "status": "CLAIMED", "claimTokens": token, "run": ABSENT}
        for token, ids in by_token.items()
    ]
