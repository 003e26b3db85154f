"""How the workers agree on the number of partitions, and share them evenly.

Two pollers that divided the tenants differently would both claim for some, and double their caps.
"""

from collections import Counter
from datetime import timedelta

from outbox.leader import Lease
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow

# A worker that has had no tick for this many rounds of all workers may be cut off from the broker.
_ROUNDS_WITHOUT_TICK = 3


def agreed(settings: Settings, workers: list[WorkerRow]) -> int:
    """The lowest OUTBOX_POLLERS of the live workers, so that a change can roll out."""
    return min([settings.pollers, *(worker.pollers for worker in workers)])


def in_use(store: Store, settings: Settings) -> int:
    return agreed(settings, store.workers.alive(store.clock.now()) if settings.pollers > 1 else [])


def others_agree(store: Store, lease: Lease, count: int) -> bool:
    """Announce that this holder divides by `count`, and check that every other holder does too.

    Each holder announces before it reads, so of two that disagree at least one sees the other.
    """
    store.workers.announce_poller(lease.node, lease.slot, lease.fencing_number, count)
    others = [
        holder
        for holder in store.leases.snapshot(lease.name)
        if holder.name == lease.name and holder.fencing_number != lease.fencing_number
    ]
    if not others:
        return True
    workers = {row.name: row for row in store.workers.named(holder.node for holder in others)}
    for holder in others:
        worker = workers.get(holder.node)
        # A worker of release 0.1 announces nothing, and polls for every tenant.
        unannounced = count if worker and worker.pollers > 1 else 1
        if (worker.polls if worker else {}).get(holder.fencing_number, unannounced) != count:
            return False
    return True


def holds_too_many(store: Store, settings: Settings, node: str, workers: list[WorkerRow]) -> bool:
    """Whether a worker that could poll holds at least two slots fewer than this node."""
    name = settings.lease_name("poll")
    held = Counter(holder.node for holder in store.leases.snapshot(name) if holder.name == name)
    rounds = _ROUNDS_WITHOUT_TICK * len(workers) * settings.poll_interval
    return any(
        held[worker.name] <= held[node] - 2
        for worker in workers
        if worker.slots and worker.ticked_at
        if worker.seen_at - worker.ticked_at < timedelta(seconds=rounds)
    )
