import pytest

from outbox import Forbidden, InvalidInput, NotFound, handler
from outbox.dispatch.backfill import advance_backfills
from tests.manage.helpers import everything, only

BASE = "https://app.example/hooks"


@pytest.fixture
def portal(admin):
    for key in ("order.paid", "order.shipped"):
        admin.event_types.put(key, example={"type": key})
    link = admin.tokens.create_portal_link(base_url=BASE)
    assert link.url == f"{BASE}/portal?token={link.token}"
    return admin.acting_for(admin.tokens.verify(link.token), "portal")


def test_what_a_portal_binds_passes_only_catalogued_types(
    admin, portal, store, settings, drain, receiver
):
    def delivered(*keys):
        before = len(receiver.requests)
        for key in keys:
            admin.events.publish(key)
        drain()
        return sorted((r.path, r.headers["outbox-routing-key"]) for r in receiver.requests[before:])

    portal.endpoints.add("made", receiver.url("/made"), keys="#")
    admin.endpoints.add("bound", receiver.url("/bound"), keys="audit")
    portal.bindings.add("events", "*.shipped", endpoint="bound")
    assert delivered("order.paid", "order.secret", "arms.shipped", "order.shipped", "audit") == [
        ("/bound", "audit"),
        ("/bound", "order.shipped"),
        ("/made", "order.paid"),
        ("/made", "order.shipped"),
    ]
    admin.bindings.add("events", "#", endpoint="made")  # Saving it again must not widen it.
    admin.event_types.put("order.refunded")
    admin.event_types.delete("order.paid")
    assert delivered("order.paid", "order.secret", "order.refunded") == [
        ("/made", "order.refunded")
    ]

    portal.endpoints.add("late", receiver.url("/late"))
    portal.endpoints.update("late", keys=["#"])
    portal.endpoints.backfill("late")
    while advance_backfills(store, settings, store.clock.now()):
        pass
    assert delivered() == [("/late", "order.refunded"), ("/late", "order.shipped")]

    admin.exchanges.add("internal", "fanout")
    for source in ("internal", "outbox.system"):
        with pytest.raises(Forbidden):
            portal.bindings.add(source, "#", endpoint="made")
        with pytest.raises(Forbidden):
            portal.endpoints.add("other", receiver.url(), keys="#", source=source)
    with pytest.raises(Forbidden):
        portal.bindings.add("events", "#", exchange="internal")


def test_a_portal_sees_only_what_went_to_its_webhooks(admin, portal, drain, receiver):
    handler("ledger", keys="#")(lambda event: None)
    for name in ("a", "b"):
        portal.endpoints.add(name, receiver.url(), keys="#")
    for number in range(6):
        admin.events.publish("order.paid", event_id=f"paid-{number}")
        admin.events.publish("internal", event_id=f"internal-{number}")
    drain()
    admin.events.publish("internal", event_id="internal-unclaimed")

    for limit in (1, 3, 50):
        ids = [event.event_id for event in everything(portal.events.list, limit=limit)]
        assert sorted(ids) == [f"paid-{number}" for number in range(6)]
    assert not everything(portal.events.list, routing_key="internal", limit=2)
    assert not portal.events.list(event_id="internal-0").items
    assert {one.endpoint for one in everything(portal.deliveries.list, limit=5)} == {"a", "b"}
    assert [one.name for one in portal.endpoints.list()] == ["a", "b"]
    assert {one.endpoint for one in portal.bindings.list()} == {"a", "b"}
    to_ledger = only(admin.deliveries.list(event_id="paid-0", endpoint="ledger")).id
    for look in (
        lambda: portal.events.get("internal-0"),
        lambda: portal.events.get("internal-unclaimed"),
        lambda: portal.events.get(ref=admin.events.get("internal-0").ref),
        lambda: portal.endpoints.preview("a", event_id="internal-0"),
        lambda: portal.events.replay("internal-0"),
        lambda: portal.deliveries.list(event_id="internal-0"),
        lambda: portal.deliveries.get(to_ledger),
        lambda: portal.deliveries.attempts(to_ledger),
        lambda: portal.endpoints.get("ledger"),
    ):
        with pytest.raises(NotFound):
            look()
    assert portal.events.replay("paid-0").as_json() == {"replayed": 2, "skipped": 0}


def test_bad_scopes_and_lifetimes_make_no_token(admin):
    for options in (
        {"scopes": []},
        {"scopes": ["admin"]},
        {"expires_in": 0},
        {"expires_in": "soon"},
    ):
        with pytest.raises(InvalidInput):
            admin.tokens.create(**options)
    for scopes in (None, ["read", "manage"]):
        with pytest.raises(InvalidInput, match="one tenant"):
            admin.for_tenant("*").tokens.create(scopes=scopes)
    with pytest.raises(InvalidInput, match="30 days"):
        admin.tokens.create_portal_link(expires_in="31d", base_url=BASE)
    assert not admin.for_tenant("*").tokens.list().items


def test_a_handler_can_tell_that_a_tenants_token_published(admin, drain):
    seen = {}
    handler("ledger", keys="#")(lambda event: seen.update({event.event_id: event.by_tenant}))
    admin.events.publish("k", event_id="ours")
    admin.restricted().events.publish("k", event_id="theirs")
    drain()
    assert seen == {"ours": False, "theirs": True}
    assert admin.events.get("theirs").by_tenant
