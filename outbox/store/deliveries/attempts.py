"""The record of each attempt."""

from collections.abc import Sequence

from pymongo import UpdateOne
from pymongo.errors import BulkWriteError

from outbox.model.delivery import VANISHED, Run, attempt_id
from outbox.model.reply import Outcome, Reply
from outbox.store.collections import Collections, Document, Write, duplicates_in
from outbox.store.deliveries.rows import DeliveryRow


def attempt_document(run: Run, reply: Reply, duration: float, worker: str) -> Document:
    document: Document = {
        "_id": attempt_id(run.delivery_id, run.attempt),
        "bucket": run.bucket,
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


class Attempts:
    def __init__(self, collections: Collections) -> None:
        self._attempts = collections.attempts

    def record(self, documents: Sequence[Document]) -> None:
        try:
            self._attempts.insert_many(documents, ordered=False)
        except BulkWriteError as error:
            # Recovery noted these as interrupted, or this is a repeat. We know how they ended.
            updates = [
                UpdateOne(
                    _key(documents[at]) | {"outcome": {"$ne": Outcome.SUCCEEDED}},
                    _overwrite(documents[at]),
                )
                for at in duplicates_in(error)
            ]
            self._attempts.bulk_write(updates, ordered=False)

    def record_in_transaction(self, attempt: Document) -> Write:
        return Write(self._attempts.name, _key(attempt), _overwrite(attempt), True)

    def note_interrupted(self, running: Sequence[DeliveryRow]) -> None:
        """Record the attempts of workers that vanished. A worker that returns corrects its own."""
        updates = [
            UpdateOne(
                {"_id": attempt_id(row["_id"], row["attempts"]), "bucket": row.get("bucket", 0)},
                {
                    "$set": {"interrupted": True},
                    "$setOnInsert": {
                        "startedAt": row.get("startedAt"),
                        "worker": row.get("worker"),
                        "outcome": Outcome.INTERRUPTED,
                        "error": VANISHED,
                    },
                },
                upsert=True,
            )
            for row in running
        ]
        if updates:
            self._attempts.bulk_write(updates, ordered=False)


def _key(attempt: Document) -> Document:
    return {"_id": attempt["_id"], "bucket": attempt["bucket"]}


def _overwrite(attempt: Document) -> Document:
    fields = {name: value for name, value in attempt.items() if name not in _key(attempt)}
    return {"$set": fields} if "error" in fields else {"$set": fields, "$unset": {"error": ""}}
