"""Gives the deliveries that release 0.1 routed the size of their event's body."""

import sys
from contextlib import suppress
from itertools import islice

from outbox.errors import InvalidEvent
from outbox.model.delivery import id_bytes
from outbox.model.names import Status
from outbox.model.payload import to_body
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import ABSENT, Document, among, update_each

_BATCH = 500
_NO_SIZE = {"size": ABSENT}


def convert_open(store: Store, settings: Settings) -> None:
    _convert(store, {"status": among([Status.PENDING, Status.CLAIMED])})


def convert_finished(store: Store, settings: Settings) -> None:
    """A finished delivery needs its size too, since it can be replayed."""
    _convert(store, {})


def _convert(store: Store, query: Document) -> None:
    events, deliveries = store.collections.events, store.collections.deliveries
    found = deliveries.find(query | _NO_SIZE, ["event"], batch_size=_BATCH)
    while rows := list(islice(found, _BATCH)):
        sizes = {}
        for event in events.find({"_id": among(row["event"] for row in rows)}, ["payload"]):
            # A user may have deleted the event, or spoilt it. Then nothing will be sent.
            with suppress(InvalidEvent):
                body = to_body(event.get("payload"), sys.maxsize, stored=True)
                sizes[id_bytes(event["_id"])] = len(body)
        changes = {row["_id"]: {"size": sizes.get(id_bytes(row["event"]), 0)} for row in rows}
        update_each(
            deliveries, [({"_id": id_} | _NO_SIZE, {"$set": one}) for id_, one in changes.items()]
        )
