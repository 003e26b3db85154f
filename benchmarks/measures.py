"""One run of each kind of measurement, on a build that is already up."""

import statistics
import time

from benchmarks import data
from benchmarks.rig import cpu_seconds

_STEADY_BACKLOG = 2000


def throughput(site, events, limit, *, copies=1):
    """Time from the first insert to the last DONE, when each must have arrived exactly once.

    A run that takes over `limit` seconds is cut there, and its figures are for what had arrived.
    """
    rig, collection, events = site.rig, site.db.outbox_events, list(events)
    wanted = len(events) * copies
    costs, began = _costs(site), time.monotonic()
    data.insert(site, events)
    memory, arrived, finished = [], 0, False
    while not finished and time.monotonic() - began < limit:
        time.sleep(0.05)
        arrived = rig.ask_receiver("count")["distinct"]
        memory.append((arrived, site.megabytes()))
        finished = arrived >= wanted and not _has_any(site, "PENDING", "CLAIMED", "ROUTED")
    seconds, ledger = time.monotonic() - began, rig.ask_receiver("count")
    if not arrived:
        raise RuntimeError(f"nothing arrived in {limit} s:\n{site.workers[0].log[-3000:]}")
    costs = _spent(site, costs, arrived)
    if finished:
        done = {"_id": {"$in": [event["_id"] for event in events]}, "status": "DONE"}
        if (ledger["requests"], collection.count_documents(done)) != (wanted, len(events)):
            raise RuntimeError(f"{wanted} deliveries were due, but the receiver reports {ledger}")
    return {
        "per_second": arrived / seconds,
        "percent_arrived": 100 * arrived / wanted,
        "peak_in_flight": ledger["peak"],
        "mib_at_a_quarter": next(size for count, size in memory if count >= arrived / 4),
        "mib_at_the_end": memory[-1][1],
        "mib_at_most": max(size for _, size in memory),
        **costs,
    }


def routing(site, events):
    """Time from the first insert until the last event has its deliveries."""
    costs, began = _costs(site), time.monotonic()
    data.insert(site, events)
    site.beat.wait_until(lambda: not _has_any(site, "PENDING", "CLAIMED"), "route all", timeout=120)
    rate = len(events) / (time.monotonic() - began)
    return {"routed_per_second": rate} | _spent(site, costs, len(events))


def storage(site, count):
    """Report the bytes that each finished event has left behind. The database must be new."""
    client = site.rig.client
    client.admin.command("fsync")
    sizes = [
        next(site.db[f"outbox_{name}"].aggregate([{"$collStats": {"storageStats": {}}}]))
        for name in ("events", "deliveries", "attempts")
    ]
    # Batched inserts and transactions are logged as commands, with the namespaces inside.
    ours = {"$regex": f"^{site.db.name}\\."}
    logged = client.local["oplog.rs"].aggregate(
        [
            {"$match": {"$or": [{"ns": ours}, {"o.applyOps.ns": ours}]}},
            {"$group": {"_id": None, "bytes": {"$sum": {"$bsonSize": "$$ROOT"}}}},
        ]
    )
    fields = {"documents": "size", "on_disk": "storageSize", "indexes": "totalIndexSize"}
    totals = {name: sum(s["storageStats"][field] for s in sizes) for name, field in fields.items()}
    totals["oplog"] = next(logged)["bytes"]
    return {f"bytes {name}": total / count for name, total in totals.items()}


def latency(site, seconds, rate=50):
    """Time from just before each insert to its arrival, on the clock that the processes share."""
    rig, inserted = site.rig, {}
    costs, began = _costs(site), time.monotonic()
    for number, event in enumerate(data.events(max(2, round(seconds * rate)), 10)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        inserted[event["eventId"]] = time.monotonic()
        site.db.outbox_events.insert_one(event)
    rig.receiver.wait_until(
        lambda: rig.ask_receiver("count")["distinct"] == len(inserted), "get all"
    )
    arrivals = rig.ask_receiver("arrivals/default")
    delays = [arrivals[event_id][0] - at for event_id, at in inserted.items()]
    return percentiles(delays) | _spent(site, costs, len(inserted))


def steady_state(site, seconds):
    """Keep a backlog while retention removes what has finished. The warm-up does not count."""
    rig, collection, inserted = site.rig, site.db.outbox_events, 0

    def keep_busy(duration):
        nonlocal inserted
        end = time.monotonic() + duration
        while True:
            arrived = rig.ask_receiver("count")["distinct"]
            if time.monotonic() > end:
                return arrived, inserted - collection.count_documents({}), time.monotonic()
            if inserted - arrived < _STEADY_BACKLOG:
                data.insert(site, data.events(500, 10))
                inserted += 500
            else:
                time.sleep(0.05)

    before = keep_busy(2 * site.settings.retention)
    costs, stored_before = _costs(site), inserted - before[1]
    after = keep_busy(seconds)
    arrived, removed, seconds = (end - start for start, end in zip(before, after, strict=True))
    return {
        "per_second": arrived / seconds,
        "removed_per_second": removed / seconds,
        "stored_at_the_start": stored_before,
        "stored_at_the_end": inserted - after[1],
        **_spent(site, costs, arrived),
    }


def idle(site, seconds):
    before = cpu_seconds(*site.workers, site.beat), cpu_seconds(site.rig.mongod)
    time.sleep(seconds)
    return {
        "percent_of_a_core": (cpu_seconds(*site.workers, site.beat) - before[0]) / seconds * 100,
        "percent_in_mongodb": (cpu_seconds(site.rig.mongod) - before[1]) / seconds * 100,
        "mib_at_most": site.megabytes(),
    }


def percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"p50_ms": cuts[49] * 1000, "p99_ms": cuts[98] * 1000}


def _has_any(site, *statuses):
    """Each status has its own query, so that it can use a partial index."""
    claimed = {"outbox.receivedAt": {"$exists": True}}
    is_ours = "queue" in site.db.outbox_events.index_information()
    queries = [{"status": s} | (claimed if is_ours and s == "ROUTED" else {}) for s in statuses]
    return any(site.db.outbox_events.find_one(query, {"_id": 1}) for query in queries)


def _costs(site):
    """Return running totals, which include the producer's inserts."""
    status = site.rig.client.admin.command("serverStatus")
    documents = status["metrics"]["document"]
    return {f"cpu_us {role}": used * 1e6 for role, used in site.cpu_seconds().items()} | {
        "calls": status["network"]["numRequests"],
        "writes": documents["inserted"] + documents["updated"] + documents["deleted"],
    }


def _spent(site, before, deliveries):
    after = _costs(site)
    return {name: (after[name] - before[name]) / deliveries for name in before if name in after}
