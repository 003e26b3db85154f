"""Removes the text that format 1 put in place of an erased event's headers."""

from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import PRESENT, unset


def convert(store: Store, settings: Settings) -> None:
    query = {"payloadErasedAt": PRESENT, "headers": "erased"}
    store.collections.events.update_many(query, {"$unset": unset("headers")})
