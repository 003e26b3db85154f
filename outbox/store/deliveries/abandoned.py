"""Ending the transactions that a dead worker's handlers left open.

MongoDB keeps them for a minute or more, and until then no write gets at their documents.
"""

import hashlib
import logging
from collections.abc import Collection

from pymongo import ReadPreference
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from outbox.store.collections import Collections, Document, among

log = logging.getLogger(__name__)


def handler_app_name(worker: str) -> str:
    """What a worker's handlers call themselves to MongoDB, which allows 128 bytes."""
    return f"celery-mongo-outbox handlers {hashlib.sha256(worker.encode()).hexdigest()[:24]}"


def end_transactions(collections: Collections, workers: Collection[str]) -> None:
    """A user may always end its own sessions. If the server refuses, its time limit still holds.

    A worker that was only paused finds its transaction aborted, and nothing of it committed.
    """
    # The URL may ask for a secondary, or for a read concern that $currentOp refuses.
    admin = collections.db.client.get_database(
        "admin", read_preference=ReadPreference.PRIMARY, read_concern=ReadConcern()
    )
    theirs = {"appName": among(map(handler_app_name, workers)), "transaction": {"$exists": True}}
    stages: list[Document] = [{"$currentOp": {"idleSessions": True}}, {"$match": theirs}]
    try:
        if sessions := [{"id": row["lsid"]["id"]} for row in admin.aggregate(stages)]:
            admin.command("killSessions", sessions)
    except OperationFailure as error:
        log.debug("could not end the transactions of %s", sorted(workers), exc_info=error)
