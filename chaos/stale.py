"""What a large crash leaves behind: thousands of claimed deliveries whose messages are lost."""

import hashlib
from datetime import UTC, datetime, timedelta

from pymongo import UpdateOne

from chaos.cluster import Cluster
from chaos.options import TIMING
from chaos.producers import Producers
from chaos.stored import time_prefix

_NEVER = datetime(3000, 1, 1, tzinfo=UTC)


def lose_messages(cluster: Cluster, producers: Producers, count: int) -> None:
    """Store what a poller would have, before any runs. The claims last until `start_the_clock`."""
    if not producers.publish("burst", count):
        return
    db, now = cluster.db, datetime.now(UTC)
    token = time_prefix(now) + "0" * 12
    endpoints = {row["tenant"]: row["_id"] for row in db.outbox_endpoints.find({"name": "burst"})}
    routed, deliveries = [], []
    for event in db.outbox_events.find({}, {"eventId": 1, "tenant": 1}):
        key = {"tenant": event["tenant"], "eventId": event["eventId"]}
        bookkeeping = key | {"origin": token, "receivedAt": now, "revision": 1}
        change = {"$set": {"status": "ROUTED", "outbox": bookkeeping}}
        routed.append(UpdateOne({"_id": event["_id"]}, change))
        identity = token + hashlib.blake2b(event["_id"].binary, digest_size=8).hexdigest()
        endpoint = endpoints[key["tenant"]]
        deliveries.append(
            key
            | {"_id": f"{identity}-{endpoint}", "event": event["_id"], "endpoint": endpoint}
            | {"routingKey": "burst", "createdAt": now, "dueAt": now, "sole": True}
            | {"status": "CLAIMED", "attempts": 1, "claimTokens": [token], "claimExpiresAt": _NEVER}
        )
    db.outbox_deliveries.insert_many(deliveries)
    db.outbox_events.bulk_write(routed)


def start_the_clock(cluster: Cluster) -> dict[str, float]:
    """Date every claim to this moment, so that all expire at once. Return it by delivery id."""
    deliveries, waiting = cluster.db.outbox_deliveries, {"claimExpiresAt": _NEVER}
    ids = deliveries.distinct("_id", waiting)
    now = datetime.now(UTC)
    until = now + timedelta(seconds=TIMING["claim_timeout"])
    deliveries.update_many(waiting, {"$set": {"claimExpiresAt": until}})
    return dict.fromkeys(ids, now.timestamp())
