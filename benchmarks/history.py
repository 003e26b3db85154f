"""Fills a database with finished events, each with its delivery and its attempt."""

from datetime import UTC, datetime, timedelta

from benchmarks import data
from chaos.stored import time_prefix

_FAILED_ONE_IN = 100
_MS_APART = 100


def add_history(site, count, endpoints):
    """The server makes the documents in the stored format. The build then makes its indexes."""
    db = site.db
    first = datetime.now(UTC) - timedelta(milliseconds=count * _MS_APART, hours=1)
    # Ids start with the time. One prefix for each thousand is close enough.
    blocks = [
        {"block": block, "prefix": time_prefix(first + timedelta(seconds=block * _MS_APART))}
        for block in range(count // 1000)
    ]
    digits = {"$toString": {"$add": ["$n", 10**11]}}
    failed = {"$eq": [{"$mod": ["$n", _FAILED_ONE_IN]}, 0]}
    place = {"$mod": ["$n", len(endpoints)]}
    numbered = [
        {"$documents": blocks},
        {"$set": {"n": {"$range": [0, 1000]}}},
        {"$unwind": "$n"},
        {"$set": {"n": {"$add": ["$n", {"$multiply": ["$block", 1000]}]}}},
        {
            "$set": {
                "event": {"$toObjectId": {"$concat": ["0" * 12, digits]}},
                "eventId": {"$toString": {"$abs": {"$toHashedIndexKey": "$n"}}},
                "key": {"$concat": ["order.", {"$toString": place}]},
                "origin": {"$concat": ["$prefix", digits]},
                "endpoint": {"$arrayElemAt": [endpoints, place]},
                "at": {"$add": [first, {"$multiply": ["$n", _MS_APART]}]},
                "status": {"$cond": [failed, "FAILED", "DONE"]},
                "error": {"$cond": [failed, "HTTP 500", "$$REMOVE"]},
            }
        },
    ]
    delivery_id = {"$concat": ["$origin", "0" * 16, "-", "$endpoint"]}
    ended = {"eventId": "$eventId", "routingKey": "$key", "status": "$status"}
    ended |= {"finishedAt": "$at", "lastError": "$error"}
    ours = {"tenant": "default", "eventId": "$eventId", "origin": "$origin", "receivedAt": "$at"}
    shapes = {
        "outbox_events": ended
        | {"_id": "$event", "payload": next(data.events(1, 1))["payload"], "retainFrom": "$at"}
        | {"outbox": ours | {"revision": 2}},
        "outbox_deliveries": ended
        | {"_id": delivery_id, "event": "$event", "tenant": "default", "endpoint": "$endpoint"}
        | {"createdAt": "$at", "dueAt": "$at", "attempts": 1, "revision": 1}
        | {"reason": {"$cond": [failed, "exhausted", "$$REMOVE"]}},
        "outbox_attempts": {"_id": {"$concat": [delivery_id, "-00000001"]}, "error": "$error"}
        | {"startedAt": "$at", "durationMs": 1.0, "worker": "bench"}
        | {"outcome": {"$cond": [failed, "failed", "succeeded"]}},
    }
    for name, shape in shapes.items():
        db[name].drop()
        db.aggregate([*numbered, {"$replaceWith": shape}, {"$out": name}])
    init = site.run("-m", "outbox", "init", mongo_timeout=3600)
    if init.wait(3600):
        raise init.failure("could not build the indexes")
    site.rig.client.admin.command("fsync")
