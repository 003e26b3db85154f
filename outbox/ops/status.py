"""The former home of `admin.status`."""

from collections.abc import Collection

from outbox.manage import Admin
from outbox.manage.status import Cluster, Overview
from outbox.manage.status import read_cluster as cluster
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.backlog import Backlog
from outbox.store.monitoring.series import LIVE_CAP, Point

__all__ = ["Backlog", "Cluster", "Point", "cluster", "endpoint_backlogs", "overview"]


def overview(store: Store, settings: Settings, *, tenant: str | None, minutes: int) -> Overview:
    admin = Admin.from_store(store, settings, tenant=tenant or "*")
    return admin.status.overview(minutes=minutes)


def endpoint_backlogs(store: Store, ids: Collection[str]) -> dict[str, Backlog]:
    cap = max(100, LIVE_CAP // max(1, len(ids)) // 100 * 100)
    return store.stats.backlogs.of_endpoints(ids, store.clock.now(), cap)
