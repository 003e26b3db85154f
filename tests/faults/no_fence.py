"""For OUTBOX_HANDLERS: any message starts its delivery, whatever has become of the claim."""

from outbox.delivery import engine

_start = engine.start


def start(store, settings, claims, *args, **kwargs):
    for claim in claims:
        store.collections.deliveries.update_one(
            {"_id": claim.delivery_id, "status": "DONE"},
            {"$set": {"status": "CLAIMED", "claimTokens": [claim.token]}},
        )
    return _start(store, settings, claims, *args, **kwargs)


engine.start = start
