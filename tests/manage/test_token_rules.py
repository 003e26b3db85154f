"""A token keeps within its limits, and gains nothing by changing what the staff set up."""

import base64
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import bson
import pytest

from outbox import Conflict, Forbidden, InvalidInput, NotFound, handler
from outbox.errors import RateLimited
from outbox.manage import previews
from outbox.manage.views import Replayed
from outbox.routing import RoutingTable
from outbox.store import paging
from tests.endpoints.webhook.test_credentials import pki  # noqa: F401
from tests.manage.helpers import URL, only, staffs_name
from tests.support.waiting import wait_for

ELSEWHERE = "http://127.0.0.1:10/never-called"
LEGACY = {"header": "X-Signature", "secret": "hush"}
OAUTH2 = {"token_url": URL, "client_id": "shop", "client_secret": "hush"}


@pytest.fixture
def portal(admin):
    admin.event_types.put("order.paid")
    link = admin.tokens.create_portal_link(base_url=URL)
    return admin.acting_for(admin.tokens.verify(link.token), "portal")


@pytest.mark.parametrize("headers", [None, {"Authorization": "***"}, {"authorization": "A ***"}])
def test_no_token_can_send_a_stored_header_to_another_server(admin, portal, headers):
    stored = {"Authorization": "Bearer hush", "X-Shop": "berlin"}
    admin.endpoints.add("a", URL, headers=stored, portal=True)
    for caller in (portal, admin.restricted()):
        with pytest.raises(InvalidInput, match=r"another server.*header [Aa]uthorization again"):
            caller.endpoints.update("a", url=ELSEWHERE, headers=headers)
        caller.endpoints.update("a", url=f"{URL}/new", headers=headers)
    portal.endpoints.update("a", url=ELSEWHERE, headers={"Authorization": "Bearer theirs"})
    admin.endpoints.update("a", url=URL, headers=headers)


@pytest.mark.parametrize("name", ["oauth2", "tls", "legacy_signature"])
def test_no_token_can_take_a_stored_login_to_another_server(admin, portal, pki, name):  # noqa: F811
    option = {name: {"oauth2": OAUTH2, "tls": pki[1], "legacy_signature": LEGACY}[name]}
    shown = {name: getattr(admin.endpoints.add("a", URL, portal=True, **option), name)}
    for caller in (portal, admin.restricted()):
        for kept in ({}, shown):
            with pytest.raises(InvalidInput, match="another server"):
                caller.endpoints.update("a", url=ELSEWHERE, **kept)
    portal.endpoints.update("a", url=ELSEWHERE, **option)
    admin.endpoints.update("a", url=URL)
    portal.endpoints.update("a", url=ELSEWHERE, **{name: None})


def test_no_token_can_take_a_stored_client_key_to_a_token_server(admin, portal, pki):  # noqa: F811
    admin.endpoints.add("a", URL, portal=True, tls=pki[1])
    elsewhere = OAUTH2 | {"token_url": ELSEWHERE}
    for caller in (portal, admin.restricted()):
        with pytest.raises(InvalidInput, match=r"another server.*TLS client key again"):
            caller.endpoints.update("a", oauth2=elsewhere)
    portal.endpoints.update("a", oauth2=elsewhere, tls=pki[1])
    with pytest.raises(InvalidInput, match="TLS client key again"):
        portal.endpoints.update("a", oauth2=elsewhere | {"scope": "write"})


def test_a_key_in_the_token_url_does_not_follow_a_webhook_to_another_server(admin, portal):
    login = OAUTH2 | {"token_url": f"{URL}?apikey=opensesame"}
    shown = admin.endpoints.add("a", URL, portal=True, oauth2=login).oauth2
    with pytest.raises(InvalidInput, match="the token URL again"):
        portal.endpoints.update("a", url=ELSEWHERE, oauth2=shown | {"clientSecret": "any"})


def test_a_customers_endpoint_gives_up_its_name_to_a_handler(admin, drain):
    acme, booked = admin.for_tenant("acme"), []
    theirs = acme.restricted().endpoints.add("ledger", URL)
    handler("ledger", keys="#", tenant="acme")(lambda event: booked.append(event.event_id))
    acme.events.publish("k", event_id="one")
    drain()
    assert booked == ["one"]
    assert theirs.id in [one.id for one in acme.endpoints.list(search="ledger-")]


def test_no_token_can_ask_for_another_scope_with_the_stored_secret(admin, portal):
    shown = admin.endpoints.add("a", URL, portal=True, oauth2=OAUTH2).oauth2
    portal.endpoints.update("a", oauth2=shown)
    with pytest.raises(InvalidInput, match="client secret again"):
        portal.endpoints.update("a", oauth2=shown | {"scope": "admin"})


def test_an_edit_that_races_with_hiding_does_not_bring_the_endpoint_back(
    admin, portal, store, monkeypatch
):
    admin.endpoints.add("a", URL, portal=True)
    reconfigure = store.endpoints.reconfigure

    def hide_first(endpoint):
        monkeypatch.setattr(store.endpoints, "reconfigure", reconfigure)
        admin.endpoints.update("a", portal=False)
        return reconfigure(endpoint)

    monkeypatch.setattr(store.endpoints, "reconfigure", hide_first)
    with pytest.raises(NotFound):
        portal.endpoints.rotate_secret("a")
    assert not admin.endpoints.get("a").portal


def test_a_portal_cannot_confirm_a_guess_at_a_hidden_option(admin, portal):
    admin.endpoints.add("a", URL, portal=True, metadata={"risk": "high"})
    with pytest.raises(Forbidden, match="metadata was set for you"):
        portal.endpoints.update("a", metadata={"risk": "high"})


def test_a_portals_backfill_ignores_a_binding_that_the_staff_add_later(
    admin, portal, drain, receiver
):
    for key in ("order.paid", "internal"):
        admin.events.publish(key)
    drain()
    portal.endpoints.add("a", receiver.url(), keys="#")
    portal.endpoints.backfill("a")
    admin.bindings.add("events", "internal", endpoint=staffs_name(admin, "a"))
    wait_for(lambda: drain() and not portal.endpoints.get("a").backfill.running)
    assert [one.headers["outbox-routing-key"] for one in receiver.requests] == ["order.paid"]


def test_the_staffs_backfill_replaces_a_portals_and_keeps_to_its_own_period(
    admin, portal, db, store, drain, receiver
):
    for event_id in ("old", "recent"):
        admin.events.publish("internal", event_id=event_id)
    drain()
    since = store.clock.now() - timedelta(days=1)
    long_ago = {"outbox.receivedAt": since - timedelta(days=1)}
    db.outbox_events.update_one({"eventId": "old"}, {"$set": long_ago})
    portal.endpoints.add("a", receiver.url(), keys="#")
    outside = staffs_name(admin, "a")
    portal.endpoints.backfill("a")
    admin.endpoints.backfill(outside, since=since)
    with pytest.raises(Conflict, match="let it finish"):
        portal.endpoints.backfill("a")
    admin.bindings.add("events", "internal", endpoint=outside)
    wait_for(lambda: drain() and not portal.endpoints.get("a").backfill.running)
    assert [one.webhook_id for one in receiver.requests] == ["recent"]


def test_a_portal_leaves_the_bindings_from_other_exchanges_alone(admin, portal):
    admin.exchanges.add("internal")
    admin.endpoints.add("a", URL, portal=True, keys="#", source="internal")
    with pytest.raises(Forbidden, match="any exchange but"):
        portal.bindings.remove("internal", "#", endpoint="a")
    with pytest.raises(Forbidden, match="any exchange but"):
        portal.endpoints.preview(payload={}, routing_key="a", bindings={"internal": ["#"]})


def test_a_tokens_bindings_are_limited_in_number_and_in_words(admin, portal):
    admin.tenants.set_limits("default", max_endpoints=1)
    portal.endpoints.add("a", URL, keys=[f"k{number}" for number in range(99)])
    for key in ("." * 16, "#.*.*.*.#"):
        with pytest.raises(Forbidden, match="16 words"):
            portal.bindings.add("events", key, endpoint="a")
    with pytest.raises(InvalidInput, match="routing key"):
        portal.endpoints.preview("a", payload={}, routing_key="." * 256)
    portal.bindings.add("events", "." * 15, endpoint="a")
    with pytest.raises(Forbidden, match="100 bindings"):
        portal.bindings.add("events", "more", endpoint="a")
    admin.bindings.add("events", "." * 16, endpoint=staffs_name(admin, "a"))


def test_a_change_keeps_its_audit_entry_when_its_keys_are_refused(admin, store, monkeypatch):
    monkeypatch.setattr(store.schema, "is_standalone", lambda: True)
    admin.endpoints.add("a", URL)
    admin.tenants.set_limits("default", max_endpoints=1)
    update = partial(admin.restricted().endpoints.update, "a", url=ELSEWHERE)
    with pytest.raises(Forbidden, match="16 words"):
        update(keys=["." * 16])
    assert admin.endpoints.get("a").destination == URL
    with pytest.raises(Forbidden, match="100 bindings"):
        update(keys=[f"k{number}" for number in range(101)])
    assert admin.endpoints.get("a").destination == ELSEWHERE
    assert admin.audit_log.list(action="endpoint.updated").items


def test_a_portal_gets_nothing_that_is_not_due_or_that_the_staff_stopped(admin, portal, drain):
    portal.endpoints.add_pull("a", keys="#")
    admin.events.publish("order.paid", "hush", event_id="early", not_before=timedelta(days=1))
    for name in ("stopped", "own"):
        admin.events.publish("order.paid", "hush", event_id=name)
    drain()
    stopped, own = (only(portal.deliveries.list(event_id=name)).id for name in ("stopped", "own"))
    admin.deliveries.cancel(stopped)
    portal.deliveries.cancel(own)
    assert portal.events.get("early").payload is None
    assert "hush" not in repr(portal.endpoints.preview("a", event_id="early"))
    with pytest.raises(Forbidden, match="cancelled for you"):
        portal.deliveries.replay(stopped)
    assert portal.events.get("own").payload == "hush"
    assert portal.deliveries.replay_matching(include_cancelled=True) == Replayed(1, 1)

    portal.deliveries.cancel(own)
    admin.events.erase_payload("own")
    assert portal.deliveries.replay_matching(include_cancelled=True) == Replayed(0, 2)
    portal.endpoints.add_pull("b", keys="#")
    portal.endpoints.backfill("b")
    wait_for(lambda: drain() and not portal.endpoints.get("b").backfill.running)
    assert [one.event_id for one in portal.deliveries.list(endpoint="b")] == ["early"]


def test_a_customer_replays_an_event_that_a_handler_passes_over(admin, drain, receiver):
    handler("ledger", keys="#")(lambda event: None)
    customer = admin.for_tenant("acme").restricted()
    customer.events.publish("k", event_id="one")
    drain()
    customer.endpoints.add("a", receiver.url(), keys="#")
    assert customer.events.replay("one") == Replayed(1)


def test_masks_cannot_make_headers_grow_past_their_limit(portal):
    portal.endpoints.add("a", URL, headers={"X-A": "x y"})
    longer = {"X-A": f"x {'A' * 10_000} ***"}
    portal.endpoints.update("a", headers=longer)
    with pytest.raises(InvalidInput, match="over the limit"):
        portal.endpoints.update("a", headers=longer)


def test_a_portals_backfill_does_not_keep_internal_events_from_retention(
    admin, portal, store, db, drain
):
    for key in ("order.paid", "internal"):
        admin.events.publish(key)
    drain()
    portal.endpoints.add_pull("a", keys="#")
    portal.endpoints.backfill("a")
    store.retention.remove_events(store.clock.now() + timedelta(days=1), store.clock.now(), 10)
    assert db.outbox_events.distinct("routingKey") == ["order.paid"]


def test_a_filter_that_changes_from_one_to_true_is_stored_and_locked(admin, portal):
    portal.endpoints.add("a", URL, filter={"live": 1})
    assert (
        admin.endpoints.update(staffs_name(admin, "a"), filter={"live": True}).filter["live"]
        is True
    )
    with pytest.raises(Forbidden, match="set for you"):
        portal.endpoints.update("a", filter=None)


def test_a_preview_gives_up_on_a_filter_that_takes_too_long(portal, monkeypatch):
    monkeypatch.setattr(previews, "_FILTER_STEPS", 100)
    with pytest.raises(InvalidInput, match="too long"):
        portal.endpoints.preview(filter={"a": 1}, payload={"a": [0] * 10_000})


def test_a_slow_preview_holds_up_other_previews_but_not_what_was_sent(
    admin, portal, drain, receiver, monkeypatch
):
    portal.endpoints.add("a", receiver.url(), keys="#", transform="{{ payload.n }}")
    admin.events.publish("order.paid", {"n": 7}, event_id="one")
    drain()

    def while_previewing(*_):
        with pytest.raises(Conflict, match="another preview"):
            portal.endpoints.preview(payload={})
        assert portal.events.get("one", sent_to="a").payload == "7"

    monkeypatch.setattr(previews, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(previews, "passed_over", while_previewing)
    assert portal.endpoints.preview("a", payload={"n": 8}).body == "8"


def test_a_cursor_can_be_neither_read_nor_made(admin, portal):
    for name in ("first", "second"):
        admin.endpoints.add(name, URL, portal=True)
    cursor = portal.endpoints.list(limit=1).next_cursor
    assert b"second" not in base64.urlsafe_b64decode(cursor + "==")
    assert [one.name for one in portal.endpoints.list(cursor=cursor)] == ["second"]
    forged = base64.urlsafe_b64encode(bson.encode({"": ["f", "x"]})).decode().rstrip("=")
    with pytest.raises(InvalidInput, match="cursor"):
        portal.deliveries.list(cursor=forged)


def test_no_error_repeats_a_mistyped_token(admin):
    token = admin.tokens.create().token
    for mistyped in (token.replace("obx_", "obx_x"), token[-64:]):
        with pytest.raises(NotFound) as refusal:
            admin.tokens.revoke(mistyped)
        assert token[-20:] not in str(refusal.value)


def test_a_token_in_the_path_cannot_be_moved_to_where_it_shows(admin, portal):
    added = admin.endpoints.add("a", f"{URL}/key/opensesame", portal=True)
    assert added.destination == f"{URL}/key/***"
    with pytest.raises(InvalidInput, match="whole URL"):
        portal.endpoints.update("a", url=f"{URL}/shown/***")
    assert portal.endpoints.update("a", url=f"{URL}/v2/key/***").destination.endswith("/key/***")


def test_a_portal_cannot_backfill_through_a_binding_of_the_staff(admin, portal, drain):
    portal.endpoints.add("a", URL, keys="order.paid")
    outside = staffs_name(admin, "a")
    admin.bindings.add("events", "internal", endpoint=outside)
    with pytest.raises(Forbidden, match="binding from outside"):
        portal.endpoints.backfill("a")
    admin.restricted().endpoints.backfill(outside)
    wait_for(lambda: drain() and not portal.endpoints.get("a").backfill.running)
    admin.bindings.remove("events", "internal", endpoint=outside)
    portal.endpoints.backfill("a")


@pytest.mark.parametrize(
    ("name", "theirs", "staffs"),
    [
        ("filter", {"total": 1}, {"public": True}),
        ("transform", "{{ payload | json }}", "{{ payload.id }}"),
        ("rate_limit", 50, 1),
        ("timeout", 20, 2),
        ("metadata", {"team": "billing"}, {"risk": "high"}),
    ],
)
def test_a_portal_changes_its_own_options_but_not_those_of_the_staff(
    admin, portal, name, theirs, staffs
):
    portal.endpoints.add("a", URL, **{name: staffs})
    outside = staffs_name(admin, "a")
    admin.endpoints.update(outside, description="Saved again.")
    assert getattr(portal.endpoints.update("a", **{name: theirs}), name) == theirs
    portal.endpoints.update("a", **{name: staffs})
    admin.endpoints.update(outside, **{name: staffs})  # The same value locks it too.
    for value in (theirs, None):
        with pytest.raises(Forbidden, match=f"{name} was set for you"):
            portal.endpoints.update("a", **{name: value})
    shown = portal.endpoints.update("a", url=ELSEWHERE, description="Mine.")
    assert getattr(shown, name) == (staffs if name == "rate_limit" else None)
    assert getattr(admin.endpoints.get(outside), name) == staffs
    admin.endpoints.update(outside, **{name: None})
    portal.endpoints.update("a", **{name: theirs})


@pytest.mark.parametrize(
    "option", [{"transform": "{{ payload.id }}"}, {"filter": {"public": True}}]
)
def test_a_portal_cannot_get_around_the_staffs_transform_or_filter(admin, portal, db, option):
    endpoints, bindings = portal.endpoints, portal.bindings
    endpoints.add("a", URL, keys="order.*")
    admin.event_types.put("refund.issued")
    endpoints.add("b", URL, keys="refund.issued", **option)
    admin.endpoints.update(staffs_name(admin, "a"), **option)
    before = db.command("dbHash")["md5"]
    for way_around in (
        lambda: endpoints.add("c", URL, keys="order.paid"),
        lambda: endpoints.add("c", URL, keys="order.paid", **option),
        lambda: endpoints.add("c", URL, keys="order.not_yet_catalogued"),
        lambda: endpoints.add("c", URL, keys="a.guess.at.a.hidden.binding"),
        lambda: endpoints.add_pull("c", keys="#"),
        lambda: endpoints.update("b", description="Mine.", keys=["refund.issued", "*.paid"]),
        lambda: bindings.add("events", "order.paid", endpoint="b"),
        lambda: bindings.remove("events", "order.*", endpoint="a"),
        lambda: endpoints.update("a", keys=["refund.issued"]),
        lambda: endpoints.delete("a"),
    ):
        with pytest.raises(Forbidden, match="for you"):
            way_around()
    assert db.command("dbHash")["md5"] == before

    endpoints.update("a", url=ELSEWHERE, keys=["order.*"])
    endpoints.add("c", URL, keys="refund.issued")
    endpoints.delete("b")
    admin.endpoints.update(staffs_name(admin, "a"), **dict.fromkeys(option))
    endpoints.update("c", keys=["#"])
    endpoints.delete("a")


def test_a_portal_cannot_get_around_a_transform_on_another_exchange(admin, portal):
    for key in ("refund.issued", "invoice.paid"):
        admin.event_types.put(key)
    admin.exchanges.add("orders")
    admin.endpoints.add("a", URL, source="orders", keys="#", transform="{}", portal=True)
    portal.endpoints.add("b", URL, keys="refund.issued")
    admin.bindings.add("orders", "order.*", exchange="events")
    with pytest.raises(Forbidden, match="for you"):
        portal.endpoints.add("c", URL, keys="order.paid")
    portal.endpoints.add("c", URL, keys="invoice.paid")


def test_a_portals_samples_do_not_spell_out_a_binding_between_exchanges(admin, portal, drain):
    admin.exchanges.add("inner")
    admin.bindings.add("events", "hush", exchange="inner")
    admin.endpoints.add("a", URL, source="inner", keys="#", portal=True)
    sample = {"payload": {}, "routing_key": "hush"}
    assert admin.endpoints.preview("a", **sample).is_bound
    assert not portal.endpoints.preview("a", **sample).is_bound
    assert not portal.endpoints.preview(bindings={"events": ["#"]}, **sample).is_bound
    admin.events.publish("hush", event_id="sample")
    drain()
    assert portal.endpoints.preview("a", event_id="sample").is_bound


def test_where_a_page_stops_does_not_count_the_events_of_others(admin, drain, monkeypatch):
    monkeypatch.setattr(paging, "WINDOWS", (20,))
    for tenant, key, count in ("other", "hush", 17), ("default", "own", 30):
        for _ in range(count):
            admin.for_tenant(tenant).events.publish(key)
            drain()
    listing = partial(admin.restricted().events.list, routing_key="hush", limit=1)
    assert {bool(listing().next_cursor) for _ in range(100)} == {True, False}


def test_a_token_is_not_told_to_publish_again_what_failed_at_a_hidden_endpoint(admin, drain):
    admin.for_tenant("*").endpoints.add("lake", URL, keys="k")
    admin.events.publish("k", event_id="e")
    drain(max_attempts=1)
    with pytest.raises(Forbidden, match="administrator"):
        admin.restricted().events.replay("e")


@pytest.mark.parametrize("kept", [None, {"risk": {"$gt": 80}}])
def test_a_customers_filter_does_not_stay_unseen_behind_a_staff_transform(admin, portal, kept):
    portal.endpoints.add("a", URL, filter={"risk": {"$gt": 80}})
    update = partial(admin.endpoints.update, staffs_name(admin, "a"), transform="{}")
    with pytest.raises(Conflict, match="customer has set a filter"):
        update()
    assert update(filter=kept).filter == kept


def test_hidden_endpoints_do_not_crowd_out_the_unwell_ones_that_support_sees(admin):
    for tenant in ("*", "acme"):
        admin.for_tenant(tenant).endpoints.add("a", URL)
        admin.for_tenant(tenant).endpoints.pause("a")
    token = admin.for_tenant("*").tokens.create(scopes=["read"]).token
    support = admin.acting_for(admin.tokens.verify(token), "api").for_tenant("*")
    assert only(support.status.unwell_endpoints(1)).tenant == "acme"


def test_a_tokens_chain_of_exchanges_does_not_block_the_administrator(admin):
    token, names = admin.restricted(), [f"x{number}" for number in range(10)]
    for name in (*names, "ledger"):
        token.exchanges.add(name)
    for source, target in zip(names, [*names[1:], "events"], strict=True):
        token.bindings.add(source, "#", exchange=target)
    with pytest.raises(InvalidInput, match="11 hops"):
        token.bindings.add("events", "#", exchange="ledger")
    admin.bindings.add("events", "#", exchange="ledger")


def test_a_link_whose_binding_is_refused_leaves_no_endpoint(admin):
    admin.tenants.set_limits("default", max_endpoints=2)
    token = admin.restricted()
    token.endpoints.add("a", URL, keys=[f"k{number}" for number in range(200)])
    token.queues.add("q")
    with pytest.raises(Forbidden, match="200 bindings"):
        token.queues.bind("q", URL, source="events", key="more", method="POST")
    assert only(admin.endpoints.list()).name == "a"


@pytest.mark.parametrize("key", ["#.a" * 50, "a." * 100])
def test_a_portals_keys_are_bounded_before_they_are_matched(admin, portal, monkeypatch, key):
    admin.endpoints.add("a", URL, keys="order.paid", transform="{}", portal=True)
    monkeypatch.setattr(RoutingTable, "route", lambda *_: 1 / 0)
    with pytest.raises(Forbidden):
        portal.endpoints.add("b", URL, keys=["plain", key])


@pytest.mark.parametrize(
    "option", [{"transform": "{{ 1 | divided_by: payload.hush }}"}, {"filter": {"hush": 0}}]
)
def test_a_portal_cannot_read_the_staffs_transform_or_filter_from_previews(admin, portal, option):
    admin.endpoints.add("a", URL, portal=True, **option)
    with pytest.raises(Forbidden, match="for you"):
        portal.endpoints.preview("a", payload={"hush": 0})
    portal.endpoints.add("b", URL, filter={"hush": 0})
    assert portal.endpoints.preview("b", payload={"hush": 0}).matches


def test_default_limits_bind_tokens_and_not_the_administrator(admin, portal):
    for caller in (portal, admin.restricted()):
        for option, limit in (({"max_concurrency": 10_000}, "100"), ({"timeout": 300}, "30s")):
            with pytest.raises(Forbidden, match=f"at most {limit}"):
                caller.endpoints.add("greedy", URL, **option)
    admin.endpoints.add("generous", URL, max_concurrency=10_000, timeout=300, portal=True)
    assert portal.endpoints.update("generous", description="It stays.").max_concurrency == 10_000
    assert admin.tenants.limits("default").as_json() == {
        "tenant": "default",
        "maxConcurrency": 100,
        "publishRate": None,
        "maxEndpoints": 100,
        "maxTimeout": 30,
        "testRate": 1,
    }


def test_requests_that_race_cannot_pass_the_limits_together(admin, portal, db):
    def granted(act, refusal):
        with ThreadPoolExecutor(8) as pool:
            errors = [one.exception() for one in [pool.submit(act, n) for n in range(16)]]
        assert all(isinstance(error, refusal | None) for error in errors), errors
        return errors.count(None)

    admin.tenants.set_limits("*", max_endpoints=3, test_rate=0.001)
    portal.endpoints.add("a", URL)
    added = granted(lambda number: portal.endpoints.add(f"n{number}", URL), Forbidden)
    assert db.outbox_endpoints.count_documents({}) == 1 + added <= 3
    # The sixth test begins as the burst of five ends.
    sent = granted(lambda _: portal.endpoints.send_test("a"), RateLimited)
    assert db.outbox_events.count_documents({}) == sent in (5, 6)
    admin.endpoints.send_test(staffs_name(admin, "a"))


def test_a_test_event_does_not_name_an_endpoint_for_every_tenant(admin):
    endpoints = admin.for_tenant("*").endpoints
    endpoints.add("audit-feed", URL)
    event = admin.restricted().events.get(endpoints.send_test("audit-feed").event_id)
    assert "audit-feed" not in str(event.as_json())


@pytest.mark.parametrize("what", ["exchanges", "queues"])
def test_a_token_leaves_the_administrator_room(admin, monkeypatch, what):
    monkeypatch.setattr(f"outbox.manage.{what}.MAX_{what.upper()}", 1)
    for caller, limit in ((admin.restricted(), 1), (admin, 2)):
        getattr(caller, what).add(f"number-{limit}")
        with pytest.raises(InvalidInput, match=f"limit of {limit} {what}"):
            getattr(caller, what).add("one-more")
