"""The worker's side of deliveries: starting claims, keeping them alive and ending them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from pymongo import UpdateMany, UpdateOne
from pymongo.errors import BulkWriteError

from outbox.model.delivery import Claim, Run, attempt_id
from outbox.model.reply import Outcome, Reply
from outbox.store import transitions
from outbox.store.collections import (
    BY_ID,
    Collections,
    Document,
    among,
    duplicates_in,
    update_and_read,
)
from outbox.store.deliveries import unstarted

_COUNTS = ("attempts", "failures", "crashes")
_RUN_FIELDS = dict.fromkeys(
    ("event", "endpoint", "tenant", "createdAt", "expiresAt", "startedBy", *_COUNTS), 1
)


class Write(NamedTuple):
    """The arguments of one `update_one`, for a caller that has its own session."""

    collection: str
    query: Document
    update: Document
    upsert: bool


def attempt_document(run: Run, reply: Reply, duration: float, worker: str) -> Document:
    document: Document = {
        "_id": attempt_id(run.delivery_id, run.attempt),
        "startedAt": run.started_at,
        "durationMs": round(duration * 1000, 1),
        "worker": worker,
        "outcome": reply.outcome.value,
    }
    if reply.status_code is not None:
        document["statusCode"] = reply.status_code
    if reply.excerpt:
        document["response"] = reply.excerpt
    if reply.outcome is not Outcome.SUCCEEDED:
        document["error"] = reply.error
    if reply.outcome is Outcome.INTERRUPTED:
        document["interrupted"] = True
    return document


class Runs:
    """A worker must not hold two runs of one delivery: then a batch can share one condition."""

    def __init__(self, collections: Collections) -> None:
        self._deliveries = collections.deliveries
        self._attempts = collections.attempts

    def start(
        self, claims: Sequence[Claim], run_id: str, worker: str, now: datetime, until: datetime
    ) -> list[Run]:
        """Start the claims that nobody has started. Repeating it with one `run_id` is safe."""
        started = {"run": run_id, "worker": worker, "startedAt": now, "claimExpiresAt": until}
        mine_too = {"run": among([None, run_id])}  # a repeat renews what the first try started
        writes = [
            (query | mine_too, {"$set": started | {"startedBy": query["claimTokens"]}})
            for query in unstarted(claims)
        ]
        found: Iterable[Document]
        if len(claims) == 1:  # a quiet system, in which each round trip is latency
            found = update_and_read(self._deliveries, *writes[0], _RUN_FIELDS)
        else:
            updates = [UpdateMany(*write, hint=BY_ID) for write in writes]
            self._deliveries.bulk_write(updates, ordered=False)
            ours = {"_id": among(claim.delivery_id for claim in claims), "run": run_id}
            found = self._deliveries.find(ours, _RUN_FIELDS, batch_size=len(claims) + 1, hint=BY_ID)
        return [
            Run(
                run_id,
                row["startedBy"],
                row["_id"],
                row["event"],
                row["endpoint"],
                row["tenant"],
                row["attempts"],
                row.get("failures", 0),
                row.get("crashes", 0),
                row["createdAt"],
                now,
                row.get("expiresAt"),
            )
            for row in found
        ]

    def keep_alive(self, runs: Sequence[Run], until: datetime) -> set[str]:
        """Extend the claims, and return the ids of the deliveries that are still ours."""
        query = _running(runs)
        update = {"$max": {"claimExpiresAt": until}}
        if self._deliveries.update_many(query, update, hint=BY_ID).matched_count == len(runs):
            return {run.delivery_id for run in runs}
        return {row["_id"] for row in self._deliveries.find(query, {"_id": 1}).hint(BY_ID)}

    def record_attempts(self, documents: Sequence[Document]) -> None:
        try:
            self._attempts.insert_many(documents, ordered=False)
        except BulkWriteError as error:
            # Recovery noted these as interrupted, or this is a repeat. We know how they ended.
            updates = [
                UpdateOne(
                    {"_id": documents[at]["_id"], "outcome": {"$ne": Outcome.SUCCEEDED}},
                    _overwrite(documents[at]),
                )
                for at in duplicates_in(error)
            ]
            self._attempts.bulk_write(updates, ordered=False)

    def finish(self, groups: Iterable[tuple[Sequence[Run], Document]]) -> int:
        """Apply a transition to each group of runs. Returns how many claims were still ours."""
        updates = [UpdateMany(_running(runs), update, hint=BY_ID) for runs, update in groups]
        return self._deliveries.bulk_write(updates, ordered=False).matched_count if updates else 0

    def done_in_transaction(self, run: Run, attempt: Document, now: datetime) -> list[Write]:
        """The fenced DONE and its attempt. If a write matches nothing, the caller must abort."""
        return [
            Write(self._deliveries.name, _running([run]), transitions.to_done(now), False),
            Write(self._attempts.name, {"_id": attempt["_id"]}, _overwrite(attempt), True),
        ]


def _running(runs: Sequence[Run]) -> Document:
    return {
        "_id": among(run.delivery_id for run in runs),
        "status": "CLAIMED",
        "run": among({run.id for run in runs}),
    }


def _overwrite(attempt: Document) -> Document:
    fields = {name: value for name, value in attempt.items() if name != "_id"}
    return {"$set": fields} if "error" in fields else {"$set": fields, "$unset": {"error": ""}}
