"""A large crash: a leader claims thousands of deliveries, and every message is lost."""

from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta

from chaos.cluster import Cluster
from chaos.producers import Producers
from outbox.dispatch.dispatch import DispatchState, dispatch
from outbox.model.delivery import Claim
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity


class _Void:
    def publish(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        return {}


def lose_messages(cluster: Cluster, producers: Producers, count: int) -> None:
    """Call it while nobody leads. The claims do not expire until `start_the_clock`."""
    producers.publish("burst", count)
    patient = {"mongo_timeout": 120, "claim_timeout": 3600, "batch_size": 1000}
    settings = cluster.settings.changed(**patient)
    state = DispatchState(Capacity(slots=count))
    with closing(Store.connect(settings)) as store:
        while dispatch(store, _Void(), store.clock, settings, state).claimed:
            pass


def start_the_clock(cluster: Cluster) -> dict[str, float]:
    """Date every claim to this moment, so that all expire at once. Returns it by delivery id."""
    deliveries, claimed = cluster.db.outbox_deliveries, {"status": "CLAIMED"}
    ids = deliveries.distinct("_id", claimed)
    now = datetime.now(UTC)
    until = now + timedelta(seconds=cluster.settings.claim_timeout)
    untouched = {"claimExpiresAt": {"$gt": until + timedelta(minutes=1)}}
    deliveries.update_many(claimed | untouched, {"$set": {"claimExpiresAt": until}})
    return dict.fromkeys(ids, now.timestamp())
