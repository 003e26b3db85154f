"""Lends each test a database. Building the indexes takes longer than most tests, so they stay."""

import uuid
from collections import deque
from contextlib import contextmanager

from outbox.store.indexes import INDEXES

# A database rests while so many others are used, so a late write of its last test does no harm.
_RESTING = 2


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
        if with_indexes and not self._client[name].command("profile", 0)["was"]:
            self._returned.append(name)
        else:
            self._client.drop_database(name)


def _empty(db):
    """Remove every document, and every collection that is not just as the outbox makes it."""
    for listed in db.list_collections():
        collection = db[listed["name"]]
        wanted = INDEXES.get(listed["name"].removeprefix("outbox_"), [])
        is_ours = listed["name"].startswith("outbox_") and not listed["options"]
        if is_ours and _has_just(collection, wanted) and collection.estimated_document_count() < 500:
            collection.delete_many({})
        else:
            collection.drop()


def _has_just(collection, wanted):
    present = [{**index, "v": 2} for index in collection.list_indexes() if index["name"] != "_id_"]
    return present == [{**index.document, "v": 2} for index in wanted]
