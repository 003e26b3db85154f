"""Gives each delivery and attempt of format 1 the bucket by which pollers and shards find it."""

from collections import defaultdict
from itertools import islice

from outbox.model.delivery import attempt_id
from outbox.model.names import Status, bucket_of
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import ABSENT, PRESENT, Document, among, update_each

_BATCH = 500
_NO_BUCKET = {"bucket": ABSENT}


def convert_open(store: Store, settings: Settings) -> None:
    has_more_to_do = [{name: PRESENT} for name in ("settleAt", "headOf", "claimExpiresAt")]
    _convert(store, {"$or": [{"status": among([Status.PENDING, Status.CLAIMED])}, *has_more_to_do]})


def convert_finished(store: Store, settings: Settings) -> None:
    _convert(store, {})


def _convert(store: Store, query: Document) -> None:
    deliveries, attempts = store.collections.deliveries, store.collections.attempts
    fields = ["endpoint", "tenant", "attempts"]
    found = deliveries.find(query | _NO_BUCKET, fields, batch_size=_BATCH)
    while rows := list(islice(found, _BATCH)):
        buckets = store.shards.buckets({row["endpoint"] for row in rows})
        groups: dict[int, list[Document]] = defaultdict(list)
        for row in rows:
            groups[buckets[row["endpoint"]] or bucket_of(row["tenant"])].append(row)
        for collection in (attempts, deliveries):  # A delivery shows that its attempts are done.
            ids_of = _attempt_ids if collection is attempts else lambda row: [row["_id"]]
            writes = [
                ({"_id": among(id_ for row in own for id_ in ids_of(row))}, {"$set": {"bucket": n}})
                for n, own in groups.items()
            ]
            update_each(collection, writes)


def _attempt_ids(delivery: Document) -> list[str]:
    return [attempt_id(delivery["_id"], n + 1) for n in range(delivery["attempts"])]
