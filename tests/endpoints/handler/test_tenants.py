"""Whose events a handler gets."""

import pytest

from outbox import Admin, ConfigurationError, NewEvent, handler, handlers
from outbox.store.monitoring.workers import WorkerRow
from tests.support.dispatching import ago, event


def collecting(name, **options):
    seen = []
    handler(name, **{"keys": "#"} | options)(lambda event: seen.append(event.event_id))
    return seen


def publish_as_token(admin, event_id, tenant):
    admin.for_tenant(tenant).restricted().events.publish("a", event_id=event_id)


def test_a_handler_gets_every_tenants_events_but_not_what_customers_publish(admin, outbox, drain):
    usual, every = collecting("usual"), collecting("every", tenant="*")
    acme, default = collecting("acme", tenant="acme"), collecting("default", tenant="default")
    outbox.publish("a", event_id="ours")
    outbox.publish("a", event_id="for-acme", tenant="acme")
    publish_as_token(admin, "our-token", "default")
    publish_as_token(admin, "forged", "acme")
    drain()
    assert sorted(usual) == ["for-acme", "our-token", "ours"]
    assert sorted(every) == ["for-acme", "our-token", "ours", "outbox:~forged"]
    assert sorted(acme) == ["for-acme", "outbox:~forged"]
    assert sorted(default) == ["our-token", "ours"]


def test_a_backfill_passes_over_what_customers_published_too(admin, outbox, drain):
    outbox.publish("a", event_id="for-acme", tenant="acme")
    publish_as_token(admin, "forged", "acme")
    drain()
    seen = collecting("ledger")
    drain()
    admin.endpoints.backfill("ledger")
    drain()
    assert seen == ["for-acme"]


@pytest.mark.parametrize("theirs", [None, "direct", "fanout"])
def test_a_handlers_keys_hold_whatever_a_tenant_makes_of_its_exchange(admin, outbox, drain, theirs):
    if theirs:
        admin.for_tenant("acme").exchanges.add("billing", theirs)
    outbox.publish("user.left", tenant="acme", exchange="billing")
    seen = collecting("ledger", keys="order.*", exchange="billing")
    outbox.publish_many(
        NewEvent("order.paid", event_id=tenant, tenant=tenant, exchange="billing")
        for tenant in ("acme", "default")
    )
    drain()
    assert sorted(seen) == ["acme", "default"]


def test_a_handler_is_managed_by_its_name_alone(store, admin, outbox, drain):
    seen = collecting("ledger")
    drain()
    admin.endpoints.pause("ledger")
    outbox.publish("a", event_id="e", tenant="acme")
    drain()
    assert seen == []
    admin.endpoints.resume("ledger")
    drain()
    assert seen == ["e"]
    before = store.routes.versions(["acme"])
    admin.endpoints.delete("ledger")
    assert store.routes.versions(["acme"]) != before


def test_waiting_deliveries_follow_a_handler_that_now_serves_every_tenant(
    db, store, settings, outbox, drain
):
    collecting("ledger", keys="a", tenant="default")
    drain()
    Admin.from_store(store, settings).bindings.add("events", "by.hand", endpoint="ledger")
    handlers.declared.clear()
    outbox.publish("a", event_id="waiting", ordering_key="k")
    drain()
    assert event(db, "waiting")["status"] == "ROUTED"

    seen = collecting("ledger", keys="a")
    outbox.publish("by.hand", event_id="by hand", ordering_key="k")
    outbox.publish("a", event_id="theirs", tenant="acme")
    drain()
    assert [one for one in seen if one != "theirs"] == ["waiting", "by hand"]
    assert "theirs" in seen
    assert db.outbox_endpoints.distinct("tenant") == ["*"]


@pytest.mark.parametrize(("running", "starting"), [("default", None), ("*", "acme")])
def test_two_releases_with_different_tenants_do_not_both_get_an_event(
    store, drain, running, starting
):
    old = WorkerRow(name="old", slots=1, seen_at=ago(0), handlers=frozenset({f"{running}:ledger"}))
    store.workers.heartbeat(old, ago(-600))
    collecting("ledger", tenant=starting)
    with pytest.raises(ConfigurationError, match="handled twice"):
        drain()
