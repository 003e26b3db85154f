"""Stored events and deliveries in bulk, as the workers leave them."""

import random
from datetime import UTC, datetime, timedelta

from bson import ObjectId, Timestamp

from outbox.model.delivery import delivery_id, identity, time_prefix
from tests.manage.helpers import URL

START = datetime(2024, 1, 1, tzinfo=UTC)
TENANTS = ("default", "acme", "tiny")
PER_CLAIM = 10


def time_of(number):
    return START + timedelta(seconds=number // PER_CLAIM)


def fill(admin, db, count):
    """Most are DONE, and each rare value is on about one in fifty."""
    endpoints = {
        (tenant, name): admin.for_tenant(tenant).endpoints.add(name, URL).id
        for tenant in TENANTS
        for name in ("main", "rare")
    }
    chance = random.Random(5)
    for start in range(0, count, 10_000):
        numbers = range(start, min(count, start + 10_000))
        events, deliveries = zip(*(_pair(n, chance, endpoints) for n in numbers), strict=True)
        db.outbox_events.insert_many(events)
        db.outbox_deliveries.insert_many(filter(None, deliveries))


def _pair(number, chance, endpoints):
    def pick(*values):
        return chance.choices(values, [40, *[1] * (len(values) - 1)])[0]

    tenant = pick(chance.choice(TENANTS[:2]), "tiny")
    status = pick("DONE", "FAILED", "ROUTED", "UNROUTED", "PENDING")
    time = time_of(number)
    event = {
        "_id": ObjectId(f"{number:024x}"),
        "eventId": f"e{number}",
        "tenant": tenant,
        "routingKey": pick("common", "rare"),
        "status": status,
        "seq": Timestamp(1, number + 1),
    }
    if key := pick(None, "line"):
        event["orderingKey"] = key
    if status == "PENDING":
        return event, None
    origin = time_prefix(time) + "0" * 12
    own = {"tenant": tenant, "eventId": event["eventId"], "origin": origin, "receivedAt": time}
    event["outbox"] = own | {"revision": 1}
    if status == "UNROUTED":
        return event, None
    endpoint = endpoints[tenant, pick("main", "rare")]
    return event, {
        "_id": delivery_id(identity(origin, event["_id"]), endpoint),
        "event": event["_id"],
        "endpoint": endpoint,
        "status": "PENDING" if status == "ROUTED" else status,
        "createdAt": time,
        "dueAt" if status == "ROUTED" else "finishedAt": time,
        "attempts": 0,
        **{name: event[name] for name in ("eventId", "tenant", "routingKey")},
    }
