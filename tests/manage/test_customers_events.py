"""What a customer's token publishes cannot displace or hold up the application's events."""

import json
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from outbox import NewEvent, NotFound, Reject, handler
from outbox.endpoints.broker.messages import build_message as kombu_message
from outbox.endpoints.sqs.messages import build_message
from outbox.migration.deliveries import split_shared_lines
from outbox.model.event import Event
from tests.manage.helpers import URL, only


@pytest.fixture
def acme(admin, receiver):
    acme = admin.for_tenant("acme")
    acme.endpoints.add("books", receiver.url(), keys="#")
    return acme


@pytest.fixture
def customer(acme):
    return acme.restricted()


@pytest.mark.parametrize("event_id", ["order-124", 124, "outbox:stripe:evt_1", "é" * 127 + "x"])
@pytest.mark.parametrize("step", [1, -1], ids=["customer first", "application first"])
def test_one_id_makes_two_events_and_each_caller_finds_its_own(
    acme, customer, drain, receiver, event_id, step
):
    callers, ids = {"theirs": customer, "ours": acme}, {}
    for payload in [*callers][::step]:
        receipt = callers[payload].events.publish("k", payload, event_id=event_id)
        assert not receipt.duplicate
        ids[payload] = receipt.event_id
    drain()
    assert sorted(request.body for request in receiver.requests) == [b"ours", b"theirs"]
    assert len({request.webhook_id for request in receiver.requests}) == 2
    assert ids["ours"] == str(event_id)
    for payload, caller in callers.items():
        for name in (event_id, ids[payload]):
            again = caller.events.publish("k", "again", event_id=name)
            assert (again.event_id, again.duplicate) == (ids[payload], True)
            assert caller.events.get(name).payload == payload
            assert only(caller.deliveries.list(event_id=name)).event_id == ids[payload]
            caller.events.replay(name)
            assert drain().succeeded == (ids[payload],)
        assert {one.event_id for one in caller.events.list(event_id=event_id)} == {*ids.values()}


def test_an_id_that_only_one_side_used_finds_that_event_for_both(acme, customer):
    customer.events.publish("k", "theirs", event_id="a")
    acme.events.publish("k", "ours", event_id="b")
    for caller in (acme, customer):
        assert [caller.events.get(name).payload for name in "ab"] == ["theirs", "ours"]


def test_an_id_that_the_server_made_can_be_repeated(customer):
    made = customer.events.publish("k").event_id
    assert customer.events.publish("k", event_id=made).duplicate


def test_a_hidden_event_does_not_mask_the_customers_own_in_the_portal(admin, drain, receiver):
    acme = admin.for_tenant("acme")
    acme.endpoints.add("shop", receiver.url(), keys="public", portal=True)
    token = acme.tokens.verify(acme.tokens.create_portal_link(base_url=URL).token)
    portal = admin.acting_for(token, "portal")
    acme.events.publish("internal", event_id="e")
    drain()
    with pytest.raises(NotFound):
        portal.events.get("e")
    acme.restricted().events.publish("public", event_id="e")
    drain()
    assert portal.events.get("e").routing_key == "public"


def test_an_event_that_a_token_published_in_format_1_still_dedupes(acme, customer, db):
    acme.events.publish("k", event_id="old")
    db.outbox_events.update_one({"eventId": "old"}, {"$set": {"byTenant": True}})
    receipts = customer.events.publish_many(NewEvent("k", event_id=name) for name in ("old", "new"))
    assert [(one.event_id, one.duplicate) for one in receipts] == [
        ("old", True),
        ("outbox:~new", False),
    ]


def test_the_default_tenants_token_shares_the_applications_ids(admin):
    admin.events.publish("k", event_id="e")
    assert admin.restricted().events.publish("k", event_id="e").duplicate


def test_a_customer_holds_up_only_its_own_ordering_key(acme, customer, drain, receiver):
    customer.events.publish("k", "late", ordering_key="order", not_before=timedelta(days=365))
    customer.events.publish("k", "behind", ordering_key="order")
    acme.events.publish("k", "ours", ordering_key="order")
    drain()
    assert only(receiver.requests).body == b"ours"
    waiting = {(one.waiting, one.ordering_key) for one in acme.deliveries.list(status="PENDING")}
    assert waiting == {("not_before", "order"), ("behind_key", "order")}


@pytest.mark.parametrize("step", [1, -1], ids=["customer first", "application first"])
def test_a_line_that_format_1_shared_is_split_and_both_halves_keep_their_order(
    acme, customer, store, db, drain, receiver, step
):
    acme.endpoints.pause("books")
    for number in (1, 2):
        for key in ("theirs", "ours")[::step]:
            acme.events.publish(key, number, ordering_key="order")
    drain()
    db.outbox_events.update_many({"routingKey": "theirs"}, {"$set": {"byTenant": True}})
    for _ in range(2):
        split_shared_lines(store)
    customer.events.publish("theirs", 3, ordering_key="order")
    acme.events.publish("ours", 3, ordering_key="order")
    drain()
    waiting = sorted(one.waiting for one in acme.deliveries.list())
    assert (len(db.outbox_deliveries.distinct("headOf")), waiting) == (2, ["held"] * 6)
    acme.endpoints.resume("books")
    drain()
    for key in ("theirs", "ours"):
        own = [one.json() for one in receiver.requests if one.headers["outbox-routing-key"] == key]
        assert own == [1, 2, 3]


def test_a_key_that_looks_like_a_split_line_does_not_stop_the_migration(acme, store, db, drain):
    acme.endpoints.pause("books")
    keys = ("order", "outbox:~order", "outbox:~outbox:~order")
    for key in keys:
        acme.events.publish("k", ordering_key=key)
    drain()
    db.outbox_events.update_many({}, {"$set": {"byTenant": True}})
    for _ in range(2):
        split_shared_lines(store)
    assert len(db.outbox_deliveries.distinct("headOf")) == 3
    assert sorted(one.ordering_key for one in acme.deliveries.list()) == sorted(keys)


def test_a_notice_tells_a_customer_no_more_of_an_endpoint_than_the_api_does(
    admin, acme, customer, drain, receiver
):
    @handler("ledger", keys="k", description="hush", metadata={"pager": "hush"})
    def book(event):
        raise Reject("no")

    receiver.respond = lambda request: 500
    acme.endpoints.update("books", description="Theirs")
    for owner in (admin, acme):
        owner.events.publish("k")
    drain()

    def notices(caller):
        found = caller.events.list(routing_key="outbox.delivery.failed")
        bodies = (json.loads(caller.events.get(ref=one.ref).payload) for one in found)
        return {body["endpoint"]: body for body in bodies}

    assert notices(admin)["ledger"]["metadata"] == {"pager": "hush"}
    assert notices(customer)["books"]["description"] == "Theirs"
    assert "hush" not in str(notices(customer)["ledger"])


def test_a_customers_ordering_key_is_its_own_in_a_brokers_queue_too():
    def group(**fields):
        event = Event(event_id="1", routing_key="k", body=b"1", ordering_key="order-7", **fields)
        return build_message("queue.fifo", event)["MessageGroupId"]

    assert group(tenant="acme") == group(by_tenant=True) == "order-7"
    assert group(tenant="acme", by_tenant=True) == "outbox:~acme:order-7"


def test_a_customers_event_names_no_task_that_a_celery_worker_could_run():
    broker = SimpleNamespace(task=None, routing_key=None, is_amqp=False)
    event = Event(event_id="1", routing_key="k", headers={"task": "refund"}, by_tenant=True)
    for by_tenant, task in {False: "refund", True: "outbox:~"}.items():
        message = kombu_message("id", broker, replace(event, by_tenant=by_tenant))
        assert message["headers"]["task"] == task
        assert message["headers"].get("id") == ("outbox:~1" if by_tenant else None)
