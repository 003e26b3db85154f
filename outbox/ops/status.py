"""The former home of `admin.status`."""

from outbox.manage import Admin
from outbox.manage.status import Overview
from outbox.settings import Settings
from outbox.store import Store


def overview(store: Store, settings: Settings, *, tenant: str | None = None) -> Overview:
    return Admin.from_store(store, settings, tenant=tenant or "*").status.overview()
