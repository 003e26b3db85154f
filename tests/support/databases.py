"""Lends each test a database. Building the indexes takes longer than most tests, so they stay."""

import uuid
from collections import deque
from contextlib import contextmanager

from outbox.store.indexes import INDEXES

# A database rests while so many others are used, so a late write of its last test does no harm.
_RESTING = 2
_QUICKER_TO_DROP = 500  # This is a number of documents.


class Databases:
    def __init__(self, client):
        self._client = client
        self._returned = deque()

    @contextmanager
    def lend(self, *, with_indexes):
        name = f"test_{uuid.uuid4().hex[:12]}"
        if with_indexes and len(self._returned) > _RESTING:
            _empty(self._client[name := self._returned.popleft()])
        yield name
        db = self._client[name]
        db.command("profile", 0)
        if with_indexes:
            self._returned.append(name)
        else:  # Dropping the database would wait a tenth of a second for the journal.
            for collection in db.list_collection_names():
                db.drop_collection(collection)


def _empty(db):
    """Remove every document, and every collection that is not just as the outbox makes it."""
    for listed in db.list_collections():
        collection = db[listed["name"]]
        wanted = INDEXES.get(listed["name"].removeprefix("outbox_"), [])
        is_ours = listed["name"].startswith("outbox_") and not listed["options"]
        is_small = collection.estimated_document_count() < _QUICKER_TO_DROP
        if is_ours and is_small and _has_just(collection, wanted):
            collection.delete_many({})
        else:
            collection.drop()


def _has_just(collection, wanted):
    def by_name(indexes):
        return {index["name"]: {"v": 2, "unique": False, **index} for index in indexes}

    present = [index for index in collection.list_indexes() if index["name"] != "_id_"]
    return by_name(present) == by_name(index.document for index in wanted)
