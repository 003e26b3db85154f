"""tests/web/test_rights.py checks the entry of every route and form."""

from datetime import timedelta

import pytest

from outbox import Admin, Conflict
from outbox.store.catalog.routes import Routes
from tests.manage.helpers import everything


def test_entries_are_listed_newest_first_and_expire_on_their_own(store, settings, db):
    admin = Admin.from_store(store, settings.changed(audit_retention="30d"), interface="cli")
    for number in range(5):
        admin.for_tenant("acme").exchanges.add(f"x{number}")
    admin.exchanges.add("other")
    admin.for_tenant("acme").exchanges.delete("x0")

    def subjects(tenant, **filters):
        listing = admin.for_tenant(tenant).audit_log.list
        return [entry.subject for entry in everything(listing, limit=2, **filters)]

    assert subjects("*") == ["x0", "other", "x4", "x3", "x2", "x1", "x0"]
    assert subjects("acme", action="exchange.deleted") == ["x0"]
    (entry,) = admin.audit_log.list()
    assert (entry.interface, entry.actor[:5], entry.details) == ("cli", "user:", {"type": "topic"})
    assert subjects("default", since=entry.at) == ["other"]
    assert subjects("default", until=entry.at) == []

    stored = db.outbox_audit.find_one()
    assert stored["expiresAt"] - stored["at"] == timedelta(days=30)
    indexes = db.outbox_audit.index_information().values()
    assert [one["key"] for one in indexes if one.get("expireAfterSeconds") == 0] == [
        [("expiresAt", 1)]
    ]


def test_tenants_are_listed_by_prefix(admin, receiver):
    for tenant in ("b", "ab", "aa", "ac", "*"):
        for name in ("one", "two"):
            admin.for_tenant(tenant).endpoints.add(name, receiver.url())
    assert [one.name for one in everything(admin.tenants.list, limit=1)] == ["aa", "ab", "ac", "b"]
    assert [one.name for one in admin.tenants.list(prefix="a")] == ["aa", "ab", "ac"]


def test_a_crash_leaves_an_unconfirmed_entry_and_a_refusal_leaves_none(admin, monkeypatch):
    admin.exchanges.add("whole")
    with pytest.raises(Conflict):
        admin.exchanges.add("whole")
    monkeypatch.setattr(Routes, "changed", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        admin.exchanges.add("cut-short")
    assert admin.exchanges.get("cut-short")
    entries = [(one.subject, one.confirmed) for one in admin.audit_log.list()]
    assert entries == [("cut-short", False), ("whole", True)]
