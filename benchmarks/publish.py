"""What `publish` costs inside a transaction, against a bare `insert_one` of the same document.

Run `python -m benchmarks.publish MONGO_URL` on a replica set. It uses a scratch database.
"""

import json
import random
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from pymongo import MongoClient
from pymongo.client_session import ClientSession
from pymongo.database import Database

from outbox import Outbox
from outbox.model.format import EVENT_ID_INDEX

BASELINE = "insert_one"
WARM_UP = 20
# About 1 KB as JSON.
ORDER = {
    "customer": "cus_0123456789",
    "currency": "EUR",
    "total": 19900,
    "lines": [{"sku": f"sku-{n}", "title": "x" * 50, "count": n, "price": 1990} for n in range(10)],
}

Call = Callable[[ClientSession, str], object]


def measure(mongo_url: str, rounds: int = 1000) -> dict[str, dict[str, float]]:
    """For each kind of call, its median time in microseconds and its ratio to the baseline."""
    client: MongoClient[Any]
    with MongoClient(mongo_url) as client:
        db: Database[Any] = client[f"benchmark_{uuid.uuid4().hex[:12]}"]
        try:
            medians = _medians(db, _calls(db), rounds)
        finally:
            client.drop_database(db)
    return {
        name: {
            "microseconds": round(median * 1e6, 1),
            "ratio": round(median / medians[BASELINE], 2),
        }
        for name, median in medians.items()
    }


def _calls(db: Database[Any]) -> dict[str, Call]:
    events = db.outbox_events
    events.create_indexes([EVENT_ID_INDEX])
    publish = Outbox(db, collection_prefix="outbox_").publish
    return {
        BASELINE: lambda session, name: events.insert_one(
            {"eventId": name, "routingKey": "order.paid", "payload": ORDER, "status": "PENDING"},
            session=session,
        ),
        "publish": lambda session, _: publish("order.paid", ORDER, session=session),
        "publish with event_id": lambda session, name: publish(
            "order.paid", ORDER, session=session, event_id=name
        ),
        "publish with event_id and ordering_key": lambda session, name: publish(
            "order.paid", ORDER, session=session, event_id=name, ordering_key="order-42"
        ),
    }


def _medians(db: Database[Any], calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Each round is a transaction with the caller's own write, then every call in random order."""
    orders = db.create_collection("orders")
    rng = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    with db.client.start_session() as session:
        for _ in range(WARM_UP + rounds):
            with session.start_transaction():
                orders.insert_one(dict(ORDER), session=session)
                for name in rng.sample(list(calls), len(calls)):
                    event_id = uuid.uuid4().hex
                    start = time.perf_counter()
                    calls[name](session, event_id)
                    times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[WARM_UP:]) for name, taken in times.items()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(measure(sys.argv[1]), indent=2))
