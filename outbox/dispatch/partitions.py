"""How the workers agree on the number of partitions, and share them evenly.

Two pollers that divided the tenants differently would both claim for some, and double their caps.
"""

from collections import Counter
from datetime import timedelta

from outbox.leader import Lease
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow
from outbox.store.shards import Partition

# A worker that has had no tick for this many rounds of all workers may be cut off from the broker.
_ROUNDS_WITHOUT_TICK = 3


def agreed(settings: Settings, workers: list[WorkerRow]) -> int:
    """The lowest OUTBOX_POLLERS of the live workers, so that a change can roll out."""
    return min([settings.pollers, *(worker.pollers for worker in workers)])


def in_use(store: Store, settings: Settings) -> int:
    return agreed(settings, store.workers.alive(store.clock.now()) if settings.pollers > 1 else [])


def others_agree(store: Store, lease: Lease, partition: Partition) -> bool:
    """Announce how this holder divides the tenants, and check that all others do the same.

    Each holder announces before it reads, so of two that disagree at least one sees the other.
    """
    slot, count = partition
    store.workers.announce_poller(lease.node, slot, lease.fencing_number, count)
    others = [
        holder
        for holder in store.leases.snapshot(lease.name)
        if holder.name == lease.name and holder.fencing_number != lease.fencing_number
    ]
    workers = store.workers.named(holder.node for holder in others) if others else []
    announced = {number: of for worker in workers for number, of in worker.polls.items()}
    return all(announced.get(holder.fencing_number, count) == count for holder in others)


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
