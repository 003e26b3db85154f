"""One run of each kind of measurement, on a build that is already up."""

import statistics
import time

from benchmarks import data
from benchmarks.rig import cpu_seconds, megabytes

_INSERT_BATCH = 500
_STALL = 120


def throughput(database, processes, count, keys, *, copies=1):
    """From the first insert to the last DONE. The receiver must have got each exactly once."""
    rig, collection = database.rig, database.db.outbox_events
    events = list(data.events(count, keys))
    workers = [processes[role] for role in ("leader", "worker") if role in processes]
    rig.ask_receiver("reset")
    before, began = cpu_seconds(processes), time.monotonic()
    for start in range(0, count, _INSERT_BATCH):
        collection.insert_many(events[start : start + _INSERT_BATCH])
    memory, arrived, progressed = [], 0, time.monotonic()
    unfinished = {"status": {"$in": ["PENDING", "CLAIMED", "ROUTED"]}}
    while arrived < count * copies or collection.find_one(unfinished, {"_id": 1}):
        time.sleep(0.05)
        if (now_arrived := rig.ask_receiver("count")["distinct"]) > arrived:
            arrived, progressed = now_arrived, time.monotonic()
            memory.append((arrived / count / copies, max(map(megabytes, workers))))
        elif time.monotonic() - progressed > _STALL:
            raise RuntimeError(f"stalled at {arrived} requests:\n{workers[0].log[-3000:]}")
    seconds, after = time.monotonic() - began, cpu_seconds(processes)
    ledger = rig.ask_receiver("count")
    done = {"_id": {"$in": [event["_id"] for event in events]}, "status": "DONE"}
    if (ledger["requests"], collection.count_documents(done)) != (count * copies, count):
        raise RuntimeError(f"{count} events were inserted, but the receiver reports {ledger}")
    return {
        "per_second": count * copies / seconds,
        "peak_in_flight": ledger["peak"],
        "megabytes_at_a_quarter": next(size for share, size in memory if share >= 0.25),
        "megabytes_at_the_end": memory[-1][1],
        "megabytes_at_most": max(size for _, size in memory),
        **{f"cpu_us {role}": (after[role] - before[role]) / count / copies * 1e6 for role in after},
    }


def latency(database, seconds, keys, rate=50):
    """From just before each insert to its arrival, on the clock that the processes share."""
    rig, inserted = database.rig, {}
    began = time.monotonic()
    for number, event in enumerate(data.events(seconds * rate, keys)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        inserted[event["eventId"]] = time.monotonic()
        database.db.outbox_events.insert_one(event)
    rig.receiver.wait_until(
        lambda: rig.ask_receiver("count")["distinct"] == len(inserted), "get all"
    )
    arrivals = rig.ask_receiver("arrivals")
    delays = [(arrivals[event_id] - at) * 1000 for event_id, at in inserted.items()]
    percentiles = statistics.quantiles(delays, n=100)
    return {"p50_ms": percentiles[49], "p99_ms": percentiles[98]}


def idle(processes, seconds):
    ours = {role: processes[role] for role in ("leader", "worker", "beat")}
    before = sum(cpu_seconds(ours).values())
    time.sleep(seconds)
    return {"percent_of_a_core": (sum(cpu_seconds(ours).values()) - before) / seconds * 100}
