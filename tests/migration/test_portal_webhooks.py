"""Format 1 showed a portal every webhook. Those that customers made there stay theirs."""

import pytest

from outbox import Forbidden
from outbox.migration.portal import mark_customers_webhooks
from tests.manage.helpers import URL, staffs_name


def test_only_the_webhooks_that_customers_made_are_marked(admin, db, store, settings):
    admin.event_types.put("k")
    token = admin.tokens.verify(admin.tokens.create_portal_link(base_url=URL).token)
    portal = admin.acting_for(token, "portal")
    portal.endpoints.add("page", URL, filter={"mine": 1}, rate_limit=5)
    admin.endpoints.update(staffs_name(admin, "page"), rate_limit=1)
    admin.acting_for(token, "api").endpoints.add("api", URL)
    portal.endpoints.add("reused", URL)
    portal.endpoints.delete("reused")
    admin.endpoints.add("reused", URL)
    admin.restricted().endpoints.add("backend", URL, keys="k")
    admin.endpoints.add("staff", URL, portal=True)
    portal.endpoints.update("staff", keys=["k"])
    portal.endpoints.add("old", URL, keys="k")
    admin.endpoints.add("old-staff", URL, keys="internal", portal=True)
    portal.bindings.add("events", "k", endpoint="old-staff")
    db.outbox_audit.delete_many({"subject": {"$regex": "^old"}})
    for row in db.outbox_endpoints.find():  # Format 1 had one name for both.
        name = row["portalName"]
        db.outbox_audit.update_many({"subject": row["name"]}, {"$set": {"subject": name}})
        marks = {"portal": 1, "portalName": 1, "portalOptions": 1}
        db.outbox_endpoints.update_one(row, {"$set": {"name": name}, "$unset": marks})

    mark_customers_webhooks(store)
    assert [one.name for one in portal.endpoints.list()] == ["api", "old", "page"]
    portal.endpoints.update("page", filter=None)
    with pytest.raises(Forbidden):
        portal.endpoints.update("page", rate_limit=None)
    admin.endpoints.update("api", portal=False)
    mark_customers_webhooks(store)
    assert [one.name for one in portal.endpoints.list()] == ["old", "page"]
