"""A large crash: a leader claims thousands of deliveries, and every message is lost."""

from collections.abc import Sequence
from contextlib import closing

from chaos.cluster import Cluster
from chaos.evidence import seconds
from chaos.producers import Producers
from outbox.dispatch.dispatch import Memory, dispatch
from outbox.model.delivery import Claim
from outbox.store import Store
from outbox.store.workers import Capacity


class _Void:
    def publish(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        return {}


def lose_messages(cluster: Cluster, producers: Producers, count: int) -> dict[str, float]:
    """Call it while nobody leads. Returns when each claim was made, by delivery id."""
    producers.publish("burst", count)
    settings = cluster.settings.model_copy(update={"mongo_timeout": 60})
    memory = Memory(Capacity(slots=count))
    with closing(Store.connect(settings)) as store:
        while dispatch(store, _Void(), store.clock, settings, memory).claimed:
            pass
    return {
        row["_id"]: seconds(row["claimExpiresAt"]) - settings.claim_timeout
        for row in cluster.db.outbox_deliveries.find({"status": "CLAIMED"})
    }
