"""How the workers agree on the number of partitions, and share them evenly.

Two pollers that divided the tenants differently would both claim for some, and double their caps.
"""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from outbox.leader import Lease
from outbox.model.names import partition_of
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow

# A worker that has had no tick for this many rounds of all workers may be cut off from the broker.
_ROUNDS_WITHOUT_TICK = 3


class Partition(NamedTuple):
    """The share of the tenants that one poller serves."""

    slot: int = 0
    of: int = 1

    def owns(self, tenant: str) -> bool:
        """Any poller may take an event whose tenant is malformed, since that only fails it."""
        return self.of == 1 or not tenant or partition_of(tenant, self.of) == self.slot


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
