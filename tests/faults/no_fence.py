"""For OUTBOX_HANDLERS: any message starts its delivery, whatever has become of the claim."""

from outbox.store.deliveries.states import DeliveryStates

_start = DeliveryStates.start_if_claimed


def start(self, claims, *args, **kwargs):
    for claim in claims:
        self._deliveries.update_one(
            {"_id": claim.delivery_id, "status": "DONE"},
            {"$set": {"status": "CLAIMED", "claimTokens": [claim.token]}},
        )
    return _start(self, claims, *args, **kwargs)


DeliveryStates.start_if_claimed = start
