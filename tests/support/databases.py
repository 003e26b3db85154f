"""Lends each test a database. Building the indexes takes longer than most tests, so they stay."""

import uuid
from collections import defaultdict, deque
from contextlib import contextmanager

from outbox.model.format import FORMAT_VERSION
from outbox.store.indexes import INDEXES

# A database rests while so many others are used, so a late write of its last test does no harm.
_RESTING = 2
_QUICKER_TO_DROP = 500  # This is a number of documents.
_FORMAT = {"_id": "format", "version": FORMAT_VERSION}
_INDEXES = {
    f"outbox_{name}": [index.document for index in indexes]
    for name, indexes in INDEXES.items()
    if indexes
}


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


def from_each(db, names, *stages):
    """Run a pipeline on several collections in one command. Returns the results by collection."""
    results = defaultdict(list)
    if names:
        label = {"$replaceWith": {"result": "$$ROOT"}}
        first, *others = ([*stages, label, {"$set": {"name": name}}] for name in names)
        unions = [
            {"$unionWith": {"coll": name, "pipeline": pipeline}}
            for name, pipeline in zip(names[1:], others, strict=True)
        ]
        for row in db[names[0]].aggregate(first + unions, batchSize=10_000):
            results[row["name"]].append(row["result"])
    return results


def _empty(db):
    """Remove every document, and every collection that is not just as the outbox makes it.

    If all the indexes stay, the database is left as `Store.prepare` would leave it.
    """
    options = {listed["name"]: listed["options"] for listed in db.list_collections()}
    ours = [name for name in options if name.startswith("outbox_") and not options[name]]
    indexes = from_each(db, ours, {"$indexStats": {}}, {"$replaceWith": "$spec"})
    counts = from_each(db, ours, {"$limit": _QUICKER_TO_DROP}, {"$count": "documents"})
    kept = set()
    for name in options:
        size = sum(row["documents"] for row in counts[name])
        is_small = name in ours and size < _QUICKER_TO_DROP
        if is_small and _by_name(indexes[name]) == _by_name(_INDEXES.get(name, [])):
            kept.add(name)
            if size:
                db[name].delete_many({})
        else:
            db.drop_collection(name)
    if kept >= _INDEXES.keys():
        db.outbox_meta.insert_one(_FORMAT)


def _by_name(indexes):
    return {
        index["name"]: {"v": 2, "unique": False, **index}
        for index in indexes
        if index["name"] != "_id_"
    }
