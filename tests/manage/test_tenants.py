import bson
import pytest

from outbox import Forbidden, NotFound, Reject, handler
from outbox.errors import Unauthorized
from outbox.manage.views import Replayed, ReplayPreview
from outbox.store.monitoring.stats import Stats
from tests.manage.helpers import BROKER, URL, only


@pytest.fixture
def tenant(admin, drain):
    """A token for the default tenant, where the deployment's `ledger` has failed an event."""

    @handler("ledger", keys="#", exchange="inner", tenant="default")
    def book(event):
        raise Reject("hunter2")

    for name in ("outer", "inner"):
        admin.exchanges.add(name)
    admin.bindings.add("outer", "#", exchange="inner")
    admin.events.publish("k", exchange="outer", event_id="e")
    drain()
    return admin.restricted()


def test_a_tenant_cannot_touch_the_deployments_endpoints(admin, tenant):
    admin.endpoints.add_celery("task", BROKER, "shop.book")
    failed = only(tenant.deliveries.list()).id
    endpoints, bindings = tenant.endpoints, tenant.bindings
    acts = [
        lambda: endpoints.add_celery("new", BROKER, "shop.book"),
        lambda: endpoints.add_kombu("new", BROKER, "orders"),
        lambda: endpoints.update("task", url=BROKER),
        lambda: bindings.add("events", "#", endpoint="ledger"),
        lambda: bindings.add("events", "#", endpoint="task"),
        lambda: bindings.remove("inner", "#", endpoint="ledger"),
        lambda: bindings.remove("outer", "#", exchange="inner"),
        lambda: tenant.exchanges.delete("inner"),
        lambda: tenant.exchanges.delete("outer"),
        lambda: tenant.deliveries.replay(failed, force=True),
        lambda: tenant.deliveries.cancel(failed),
        lambda: tenant.deliveries.replay_matching(endpoint="ledger"),
        lambda: tenant.events.replay("e"),
        lambda: tenant.for_tenant("acme"),
        lambda: tenant.for_tenant("*"),
        lambda: tenant.tokens.revoke("any"),
        *(endpoints.reseal, tenant.tokens.create, tenant.tokens.list),
    ]
    for act in acts:
        with pytest.raises(Forbidden):
            act()
    for name in ("pause", "resume", "delete", "send_test", "secret", "rotate_secret", "update"):
        for endpoint in ("ledger", "task"):
            with pytest.raises(Forbidden):
                getattr(endpoints, name)(endpoint)
    assert tenant.deliveries.replay_matching() == Replayed(0, skipped=1)
    assert tenant.for_tenant("default").is_restricted


def test_a_tenant_sees_neither_their_targets_nor_their_errors(admin, tenant):
    def seen_by(viewer):
        delivery = only(viewer.deliveries.list())
        attempts = viewer.deliveries.attempts(delivery.id)
        events = viewer.events
        return [repr(one) for one in (delivery, attempts, events.get("e"), events.list())]

    assert all("hunter2" in text for text in seen_by(admin))
    assert "book" in repr(admin.endpoints.get("ledger"))
    assert tenant.endpoints.get("ledger").target == {}
    assert "hunter2" not in "".join(seen_by(tenant))
    admin.endpoints.delete("ledger")
    assert "hunter2" not in "".join(seen_by(tenant))


def test_a_consumer_gets_nothing_once_its_token_is_revoked(admin):
    admin.endpoints.add_pull("app", keys=["#"])
    token = admin.tokens.verify(admin.tokens.create().token)
    consumer = admin.acting_for(token, "api").endpoints.consumer("app")
    assert consumer.receive() == []
    admin.tokens.revoke(token.id)
    with pytest.raises(Unauthorized, match="revoked"):
        consumer.receive()


def test_no_cursor_spells_a_binding_of_an_endpoint_for_every_tenant(admin, receiver, drain):
    handler("ledger", keys="a")(lambda event: None)
    drain()
    for key in ("secret.c", "secret.d"):
        admin.bindings.add("events", key, endpoint="ledger")
    everyone = admin.for_tenant("*")
    everyone.endpoints.add("audit", receiver.url("/audit"), keys=["secret.a", "secret.b"])
    token = admin.tokens.verify(everyone.tokens.create("support", scopes=["read"]).token)
    page = admin.acting_for(token, "api").for_tenant("*").bindings.list(limit=1)
    assert (list(page), page.next_cursor) == ([], None)


@pytest.mark.parametrize("name", ["acme", "default"])
@pytest.mark.parametrize("is_bound_first", [True, False])
def test_a_customers_binding_leads_to_its_webhook_and_not_to_a_handler(
    admin, drain, receiver, is_bound_first, name
):
    refunded, acme = [], admin.for_tenant(name)
    customer = acme.restricted()
    customer.exchanges.add("refunds")
    customer.endpoints.add("own", receiver.url("/own"))
    customer.bindings.add("refunds", "#", endpoint="own")
    if is_bound_first:
        customer.bindings.add("events", "#", exchange="refunds")
    handler("refunds", keys="#", exchange="refunds")(lambda event: refunded.append(event.event_id))
    drain()
    customer.bindings.add("events", "#", exchange="refunds")

    acme.events.publish("order.paid", event_id="payment")
    acme.events.publish("order.refunded", event_id="refund", exchange="refunds")
    drain()
    assert (refunded, len(receiver.requests)) == (["refund"], 2)

    acme.bindings.add("events", "#", exchange="refunds")  # The administrator adopts the binding.
    acme.events.publish("order.paid", event_id="adopted")
    drain()
    assert refunded == ["refund", "adopted"]


def test_a_tenant_can_undo_its_own_routes(tenant):
    tenant.exchanges.add("mine")
    tenant.bindings.add("mine", "#", exchange="outer")
    tenant.bindings.remove("mine", "#", exchange="outer")
    tenant.bindings.add("mine", "#", exchange="outer")
    tenant.exchanges.delete("mine")
    assert {binding.source for binding in tenant.bindings.list()} == {"inner", "outer"}


def test_a_tenant_cannot_reroute_old_events_to_them(admin, tenant, drain):
    tenant.events.publish("old", event_id="old")
    drain()
    admin.bindings.add("events", "old", endpoint="ledger")
    with pytest.raises(Forbidden):
        tenant.events.replay("old")
    assert tenant.events.replay_unrouted(routing_key="old") == Replayed(0, skipped=1)
    assert admin.events.replay("old") == Replayed(1)


def test_tenants_share_neither_routes_nor_event_ids(admin, drain, receiver):
    acme, zeta = (admin.for_tenant(name).restricted() for name in ("acme", "zeta"))
    acme.endpoints.add("a", receiver.url(), keys="#")
    receipts = [one.events.publish("k", event_id="same") for one in (acme, zeta, zeta)]
    assert [receipt.duplicate for receipt in receipts] == [False, False, True]
    with pytest.raises(Forbidden):
        zeta.events.publish("k", tenant="acme")
    with pytest.raises(NotFound):
        zeta.bindings.add("events", "#", endpoint="a")
    with pytest.raises(NotFound):
        zeta.events.get(ref=acme.events.get("same").ref)
    drain()
    assert [request.webhook_id for request in receiver.requests] == ["acme:outbox%3A%7Esame"]
    assert zeta.endpoints.add("a", URL).tenant == "zeta"


def test_a_token_is_stored_hashed_and_can_be_revoked(admin, db):
    acme = admin.for_tenant("acme")
    new = acme.tokens.create("ci")
    assert new.token.rpartition("_")[2].encode() not in bson.encode(db.outbox_tokens.find_one())
    assert new.token not in repr(new)
    assert admin.tokens.verify(new.token) == only(acme.tokens.list())
    assert admin.tokens.verify(new.token[:-8] + "0" * 8) is None
    with pytest.raises(NotFound):
        admin.tokens.revoke(new.id)
    acme.tokens.revoke(new.id)
    assert admin.tokens.verify(new.token) is None


def test_only_the_administrator_sees_an_endpoint_for_every_tenant(
    admin, store, drain, receiver, monkeypatch
):
    monkeypatch.setattr(Stats, "attempt", store.stats.attempt)  # `drain` stores no counts.
    everyone = admin.for_tenant("*")
    receiver.respond = lambda request: 500
    everyone.endpoints.add("feed", receiver.url(), keys="#", filter={"n": 1})
    admin.endpoints.add("picky", receiver.url(), keys="k", filter={"n": 3})
    for number in (1, 2):
        admin.events.publish("k", {"n": number}, event_id=number)
    drain()
    assert admin.events.get(2).filtered_by == ("feed", "picky")
    to_feed = only(admin.deliveries.list(event_id=1))

    support = admin.acting_for(everyone.tokens.create(scopes=["read"]), "api")
    for viewer in (admin.restricted(), support):
        assert [endpoint.name for endpoint in viewer.endpoints.list()] == ["picky"]
        assert viewer.events.get(2).filtered_by == ("picky",)
        assert not viewer.deliveries.list().items
        assert not viewer.deliveries.list(status="FAILED").items
        assert viewer.deliveries.preview_replay() == ReplayPreview()
        seen = [viewer.bindings.list(), viewer.status.unwell_endpoints(10)]
        seen += [viewer.events.get(ref=event.ref) for event in viewer.events.list()]
        assert "feed" not in repr(seen)
        with pytest.raises(NotFound):
            viewer.endpoints.get("feed")
        with pytest.raises(NotFound):
            viewer.deliveries.attempts(to_feed.id)
    token = admin.restricted()
    assert token.deliveries.replay_matching() == Replayed(0)
    store.stats.flush(store.clock.now())
    overview = token.status.overview()
    assert (overview.deliveries.failed.value, sum(one.failed for one in overview.series)) == (0, 0)
    assert admin.status.overview().deliveries.failed.value == 1
    assert sum(one.failed for one in everyone.status.overview().series) == 1

    admin.exchanges.add("orders")
    admin.bindings.add("orders", "#", exchange="events")
    with pytest.raises(Forbidden):
        token.bindings.remove("orders", "#", exchange="events")

    everyone.endpoints.delete("feed")
    assert admin.deliveries.list().items
    assert not token.deliveries.list().items
