import pytest

from outbox import Conflict, Forbidden, InvalidInput, NotFound, handler
from outbox.dispatch.backfill import advance_backfills
from outbox.store import paging
from tests.manage.helpers import everything, only, staffs_name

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
    admin.endpoints.add("bound", receiver.url("/bound"), keys="audit", portal=True)
    portal.bindings.add("events", "*.shipped", endpoint="bound")
    assert delivered("order.paid", "order.secret", "arms.shipped", "order.shipped", "audit") == [
        ("/bound", "audit"),
        ("/bound", "order.shipped"),
        ("/made", "order.paid"),
        ("/made", "order.shipped"),
    ]
    # Saving it again must not widen it.
    admin.bindings.add("events", "#", endpoint=staffs_name(admin, "made"))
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


def test_a_portals_pages_tell_nothing_of_hidden_deliveries(
    admin, portal, drain, receiver, monkeypatch
):
    monkeypatch.setattr(paging, "WINDOWS", (1,))
    portal.endpoints.add("own", receiver.url(), keys="#")
    admin.endpoints.add("hidden", receiver.url(), keys="internal")
    for key in ("order.paid", *["internal"] * 6):
        admin.events.publish(key)
        drain()
    for listing in (portal.deliveries.list, portal.events.list):
        page = listing(limit=2)
        assert (len(page.items), page.next_cursor) == (1, None)


def test_a_backfill_does_not_count_internal_events_for_a_portal(
    admin, portal, store, settings, drain
):
    for key in ("order.paid", "fraud.suspected", "fraud.confirmed"):
        admin.events.publish(key)
    drain()
    portal.endpoints.add_pull("app", keys="#")
    portal.endpoints.backfill("app")
    while advance_backfills(store, settings, store.clock.now()):
        pass
    assert admin.endpoints.get(staffs_name(admin, "app")).backfill.examined == 3
    shown = portal.endpoints.get("app").backfill
    assert (shown.examined, shown.created, shown.reached) == (1, 1, shown.until)


def test_a_portal_knows_nothing_of_the_staffs_webhooks(admin, portal, drain, receiver):
    receiver.respond = lambda request: 500 if request.path == "/staff" else 200
    assert portal.endpoints.add("mine", receiver.url(), keys="order.paid", portal=False).portal
    assert not admin.endpoints.add("staff", receiver.url("/staff"), keys=["#", "secret.*"]).portal
    admin.events.publish("internal", event_id="internal")
    admin.events.publish("order.paid", event_id="paid")
    drain()
    to_staff = only(admin.deliveries.list(event_id="paid", endpoint="staff")).id
    endpoints, deliveries = portal.endpoints, portal.deliveries
    for act in (endpoints.get, endpoints.secret, endpoints.rotate_secret, endpoints.pause,
                endpoints.delete, endpoints.send_test, endpoints.backfill):  # fmt: skip
        with pytest.raises(NotFound):
            act("staff")
    for look in (
        lambda: endpoints.update("staff", url=receiver.url("/theirs")),
        lambda: endpoints.update("staff", portal=True),
        lambda: portal.bindings.add("events", "order.paid", endpoint="staff"),
        lambda: portal.events.get("internal"),
        lambda: portal.events.get("paid", sent_to="staff"),
        lambda: deliveries.attempts(to_staff),
        lambda: deliveries.replay(to_staff),
    ):
        with pytest.raises(NotFound):
            look()
    for listing in (endpoints.list, portal.bindings.list):
        page = listing(limit=1)
        assert (len(page.items), page.next_cursor) == (1, None)
    assert only(deliveries.list()).endpoint == "mine"
    assert deliveries.replay_matching().as_json() == {"replayed": 0, "skipped": 0}

    assert admin.events.get("paid").status == "FAILED"
    assert (portal.events.get("paid").status, portal.events.get("paid").last_error) == (
        "DONE",
        None,
    )
    for by in ({}, {"event_id": "paid"}):
        assert not portal.events.list(status="FAILED", **by).items
        assert only(portal.events.list(status="DONE", **by)).event_id == "paid"

    admin.endpoints.update(staffs_name(admin, "mine"), portal=False)
    assert not endpoints.list().items
    assert not portal.events.list().items


@pytest.mark.parametrize("name", ["fraud-desk", "x" * 128])
def test_a_portal_neither_meets_nor_takes_a_name_of_the_staffs(admin, portal, receiver, name):
    staffs = admin.endpoints.add(name, receiver.url("/staff"))
    mine = portal.endpoints.add(name, receiver.url(), keys="order.paid")
    assert mine == portal.endpoints.get(name) == only(portal.endpoints.list(search=name))
    assert (mine.name, only(portal.bindings.list()).endpoint) == (name, name)
    with pytest.raises(Conflict, match="exists already"):
        portal.endpoints.add(name, receiver.url())
    with pytest.raises(Conflict, match="the portal shows"):
        admin.endpoints.update(name, portal=True)
    assert admin.endpoints.get(name) == staffs

    admin.endpoints.delete(name)
    with pytest.raises(NotFound):
        admin.endpoints.update(name, url=receiver.url("/staff"))
    with pytest.raises(Conflict, match="the portal shows"):
        admin.endpoints.add(name, receiver.url("/staff"), portal=True)
    outside = only(admin.endpoints.list()).name
    admin.endpoints.add(name, receiver.url("/staff"))
    portal.endpoints.pause(name)
    assert admin.audit_log.list().items[0].subject == outside

    admin.endpoints.update(outside, portal=False)
    assert portal.endpoints.add(name, receiver.url()).id != mine.id


def test_a_customers_consumer_logs_in_under_the_name_in_the_portal(admin, portal, drain):
    portal.endpoints.add_pull("app", keys="#")
    admin.events.publish("order.paid")
    drain()
    assert admin.endpoints.consumer("app", secret=portal.endpoints.secret("app")).receive()


def test_a_portal_sees_only_what_the_staffs_transform_sends(admin, portal, drain, receiver):
    portal.endpoints.add("a", receiver.url(), keys="order.paid")
    name = staffs_name(admin, "a")
    admin.endpoints.update(name, transform="{{ payload.total | divided_by: payload.parts }}")
    for event_id, parts in (("sent", 2), ("broken", 0)):
        payload = {"total": 8, "parts": parts, "margin": "hush"}
        admin.events.publish("order.paid", payload, event_id=event_id)
    drain()
    sent = only(receiver.requests).body.decode()
    assert portal.events.get("sent").payload == sent == "4"
    assert portal.events.get("broken").payload == ""
    failed = only(portal.deliveries.list(status="FAILED"))
    assert "divided_by" in only(admin.deliveries.attempts(failed.id)).error
    for view in (failed, only(portal.deliveries.attempts(failed.id)), portal.endpoints.get("a")):
        assert "divided_by" not in str(view.as_json())
    assert failed.last_error == "the transform failed"
    for probe in (
        lambda: portal.endpoints.preview(event_id="sent"),
        lambda: portal.endpoints.preview("a", event_id="sent", transform="{{ payload.margin }}"),
        lambda: portal.endpoints.update("a", filter={"margin": "hush"}),
    ):
        with pytest.raises(Forbidden):
            probe()
    assert "hush" in admin.events.get("sent").payload
    assert admin.events.get("sent", sent_to=name).payload == sent
    admin.events.erase_payload("sent")
    assert portal.events.get("sent").payload is None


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


def test_a_portal_shows_what_its_consumer_answered(admin, portal, drain):
    portal.endpoints.add_pull("app", keys="#")
    admin.events.publish("order.paid")
    drain()
    consumer = portal.endpoints.consumer("app")
    consumer.nack([consumer.receive()[0].receipt], error="no stock")
    assert only(portal.deliveries.list()).last_error == "the consumer returned it: no stock"


def test_no_token_can_tell_an_internal_host_name_from_an_unknown_one(admin, portal, db):
    admin.endpoints.add("a", "http://127.0.0.1:9/", portal=True)
    for caller in (portal, admin.restricted()):
        shown = set()
        for error in ("the host name did not resolve: x", "address refused (see): private"):
            db.outbox_endpoints.update_one({}, {"$set": {"lastError": error}})
            shown.add(caller.endpoints.get("a").last_error)
        assert shown == {
            "the URL's host name was not found in the DNS, or its address is not public"
        }
