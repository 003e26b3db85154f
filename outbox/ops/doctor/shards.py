"""Whether the outbox uses every shard of a cluster, and whether each of them answers."""

from collections.abc import Iterator

from outbox.ops.health.finding import Finding, ok, problem, warning
from outbox.ops.wording import counted, first_few
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.sharding import Sharding


def check_shards(store: Store, settings: Settings) -> list[Finding]:
    if not store.shards.is_cluster:
        return []
    sharding = Sharding(store)
    if not (used := sharding.shards_in_use()):
        return [ok("shards", "The outbox lies on one shard. `outbox init --shard` spreads it.")]
    faults = list(_faults(sharding, used, settings))
    return faults or [ok("shards", f"The tenants are spread over {counted(len(used), 'shard')}.")]


def _faults(sharding: Sharding, used: list[str], settings: Settings) -> Iterator[Finding]:
    if silent := sharding.silent_shards():
        message = f"These shards do not answer, so their tenants wait: {first_few(silent)}."
        yield problem("shards", "shard_unreachable", message, "Give each of them a primary.")
    if (present := sharding.shards()) and present != used:
        ours, all_shards = first_few(used), first_few(present)
        message = f"The outbox is spread over {ours}, but the cluster has {all_shards}."
        yield warning("shards", "shards_changed", message, "Run `outbox init --shard`.")
    if settings.pollers % len(used):
        yield warning(
            "shards",
            "pollers_span_shards",
            f"With {counted(settings.pollers, 'poller')} for {len(used)} shards, a shard that is "
            "down also stalls tenants of another.",
            f"Set OUTBOX_POLLERS to a multiple of {len(used)} on every worker.",
        )
