"""Masks the tokens in the paths of webhook URLs, which release 0.1 stored in plain text."""

from outbox.endpoints.urls import MASK, parse_webhook_url
from outbox.errors import InvalidInput
from outbox.model.endpoint import Kind
from outbox.settings import Settings
from outbox.store import Store


def convert(store: Store, settings: Settings) -> None:
    """Requests go to the URL in `sealed`, so this changes only what is shown."""
    endpoints = store.collections.endpoints
    for row in endpoints.find({"kind": Kind.WEBHOOK, "target.url": {"$type": "string"}}):
        shown = row["target"]["url"]
        try:
            masked = parse_webhook_url(shown).masked
        except InvalidInput:  # It was edited by hand, or its masks took it over the length limit.
            masked = MASK
        if masked != shown:
            unchanged = {"_id": row["_id"], "target.url": shown}
            endpoints.update_one(unchanged, {"$set": {"target.url": masked}})
