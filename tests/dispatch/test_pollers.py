"""Several pollers share the tenants, and never divide them in two ways at once."""

from collections import Counter

from outbox import NewEvent
from outbox.dispatch import partitions
from outbox.leader import Election
from outbox.store.monitoring.workers import WorkerRow
from outbox.store.shards import Partition
from tests.support.dispatching import ago, count
from tests.support.waiting import wait_for


def test_a_holder_does_not_poll_beside_one_that_divides_the_tenants_otherwise(store, settings):
    def election(node, pollers):
        row = WorkerRow(name=node, slots=1, seen_at=ago(0), pollers=pollers)
        store.workers.heartbeat(row, ago(-60))
        return Election(store.leases, settings.lease_name("poll"), slots=3, node=node)

    with election("first", 3).hold() as first, election("second", 3).hold() as second:
        assert partitions.others_agree(store, first, Partition(first.slot, 3))
        assert not partitions.others_agree(store, second, Partition(second.slot, 2))
        assert partitions.others_agree(store, second, Partition(second.slot, 3))


def test_workers_share_the_slots_and_keep_order_and_caps_through_changes(
    db, admin, store, settings, outbox, receiver, stack, start
):
    tenants, published = "abcdef", Counter()
    for tenant in tenants:
        url = receiver.url(f"/{tenant}")
        admin.for_tenant(tenant).endpoints.add("hook", url, keys="#", max_concurrency=2)

    def publish():
        for tenant in tenants:
            first, published[tenant] = published[tenant], published[tenant] + 9
            outbox.publish_many(
                NewEvent("a", str(n), tenant=tenant, ordering_key=str(n % 3))
                for n in range(first, first + 9)
            )

    def slots_held():
        holders = store.leases.snapshot(settings.lease_name("poll"))
        return sorted(Counter(holder.node for holder in holders if not holder.released).values())

    def wait_for_shares(*shares):
        publish()
        wait_for(lambda: slots_held() == list(shares), 120, lambda: f"{shares}: {slots_held()}")
        publish()

    # At the tests' usual interval, four idle pollers would take half a core.
    (first,) = start(OUTBOX_POLLERS="4", OUTBOX_POLL_INTERVAL="0.5")
    wait_for_shares(4)
    stack.worker()
    wait_for_shares(2, 2)
    with_one = stack.worker(OUTBOX_POLLERS="1")
    wait_for_shares(1)
    assert (with_one.stop(), first.stop()) == (0, 0)
    wait_for_shares(4)

    wait_for(lambda: count(db.outbox_events, "DONE") == published.total(), 120)
    for tenant in tenants:
        arrived = [
            int(request.body) for request in receiver.requests if request.path == f"/{tenant}"
        ]
        assert sorted(arrived, key=lambda n: n % 3) == sorted(range(72), key=lambda n: n % 3)
        assert receiver.peak[f"/{tenant}"] <= 2
