import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import bson
import pytest
from bson import ObjectId

from outbox import Conflict, Reject, handler
from outbox.manage.views import Erased, Replayed
from outbox.publishing.writer import Writer
from outbox.store.catalog.configuration import ExchangeCatalog
from outbox.store.erasure import Erasure
from tests.manage.helpers import URL, only
from tests.support.waiting import wait_for

TEXT = "jane.doe"


def traces(db, text=TEXT):
    """Return the collections in which `text` is found."""
    return {
        name
        for name in db.list_collection_names()
        if any(text.encode() in bson.encode(document) for document in db[name].find())
    }


def test_an_erased_payload_leaves_no_trace_and_is_never_sent(admin, db, drain, receiver):
    @handler("quoting", keys="k")
    def quote(event):
        raise ValueError(event.body.decode())

    @handler("rejecting", keys="k")
    def reject(event):
        raise Reject(event.body.decode())

    receiver.respond = lambda request: (500, {}, request.body.decode())
    for name in ("echo", "paused"):
        admin.endpoints.add(name, receiver.url(), keys="k")
    admin.endpoints.pause("paused")
    content = {"payload": {"name": TEXT}, "headers": {"x-user": TEXT}}
    admin.events.publish("k", event_id="sent", **content)
    admin.events.publish("nowhere", event_id="unrouted", **content)
    admin.events.publish("k", "kept", event_id="other")
    drain()
    admin.events.publish("k", event_id="unclaimed", **content)
    db.outbox_events.update_many({"headers.x-user": TEXT}, {"$set": {"customer": TEXT}})
    assert traces(db) >= {"outbox_events", "outbox_deliveries", "outbox_attempts"}

    for event_id in ("sent", "unrouted", "unclaimed", "sent"):
        admin.events.erase_payload(event_id)
    assert traces(db) == set()
    erased = admin.events.get("sent")
    assert (erased.payload, erased.headers, erased.erased_at is None) == (None, {}, False)
    assert admin.events.get("other").payload == "kept"
    assert admin.events.publish("k", event_id="sent").duplicate
    to_echo = only(admin.deliveries.list(event_id="sent", endpoint="echo"))
    for replay in (
        lambda: admin.events.replay("sent"),
        lambda: admin.events.replay("unrouted"),
        lambda: admin.deliveries.replay(to_echo.id),
    ):
        with pytest.raises(Conflict, match="erased"):
            replay()
    assert admin.deliveries.replay_matching(endpoint="echo") == Replayed(1, skipped=1)
    assert admin.deliveries.preview_replay().erased == 4
    assert admin.events.replay_unrouted(routing_key="nowhere") == Replayed(0, skipped=1)

    before = len(receiver.requests)
    admin.endpoints.resume("paused")
    db.outbox_events.update_one({"eventId": "sent"}, {"$set": {"status": "PENDING"}})
    drain()
    assert {request.webhook_id for request in receiver.requests[before:]} == {"other"}
    assert admin.events.get("unclaimed").status == "FAILED"
    assert not admin.events.list(routing_key="outbox.event.failed").items


@pytest.mark.parametrize("erase", ["payload", "tenant"])
def test_an_erasure_waits_for_the_response_to_a_request_under_way(
    admin, db, drain, receiver, erase
):
    arrived, may_answer = threading.Event(), threading.Event()

    def respond(request):
        arrived.set()
        may_answer.wait(60)
        return 500, {}, request.body.decode()

    receiver.respond = respond
    acme = admin.for_tenant("acme")
    acme.endpoints.add("slow", receiver.url(), keys="k")
    acme.events.publish("k", TEXT, event_id="e")
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(drain, max_attempts=1)
        assert arrived.wait(60)
        if erase == "payload":
            erasing = pool.submit(acme.events.erase_payload, "e")
        else:
            erasing = pool.submit(admin.tenants.erase, "acme")
        wait_for(lambda: not traces(db))
        assert not erasing.done()
        may_answer.set()
        erasing.result()
        draining.exception()
    assert traces(db) == set()


@pytest.mark.parametrize("erase", ["payload", "tenant"])
@pytest.mark.parametrize("status", [200, 500])
def test_a_worker_that_outlived_its_claim_stores_no_response_after_an_erasure(
    admin, db, drain, receiver, erase, status
):
    acme = admin.for_tenant("acme")

    def respond(request):
        reset = {"$set": {"status": "PENDING"}, "$unset": {"run": "", "claimExpiresAt": ""}}
        db.outbox_deliveries.update_many({"status": "CLAIMED"}, reset)
        acme.events.erase_payload("e") if erase == "payload" else admin.tenants.erase("acme")
        return status, {}, request.body.decode()

    receiver.respond = respond
    acme.endpoints.add("slow", receiver.url(), keys="k")
    acme.events.publish("k", TEXT, event_id="e")
    drain()
    assert len(receiver.requests) == 1
    assert traces(db) == set()
    assert db.outbox_attempts.count_documents({}) == (erase == "payload")


def test_the_answer_to_a_batch_leaves_no_copy_with_another_tenant(admin, db, drain, receiver):
    receiver.respond = lambda request: (200, {}, request.body.decode())
    admin.for_tenant("*").endpoints.add(
        "lake", receiver.url(), keys="k", batch={"size": 2, "wait": "1m"}
    )
    admin.for_tenant("acme").events.publish("k", TEXT)
    admin.events.publish("k")
    drain()
    assert len(receiver.requests) == 1
    assert TEXT not in str(list(admin.tenants.export("default")))
    admin.tenants.erase("acme")
    assert traces(db) == set()


def test_an_erasure_takes_the_error_that_a_discarded_event_left_on_a_handler(admin, db, drain):
    @handler("ledger", keys="k")
    def book(event):
        raise ValueError(event.body)

    acme = admin.for_tenant("acme")
    acme.events.publish("k", TEXT, event_id="e")
    drain(max_attempts=1)
    acme.events.discard("e")
    assert traces(db) == {"outbox_endpoints"}
    admin.tenants.erase("acme")
    assert traces(db) == set()


def test_erasing_by_ref_takes_the_duplicates_of_that_tenant_too(admin, db, drain):
    for tenant, id_, payload in (("acme", 7, TEXT), ("acme", "7", TEXT), ("other", 7, "kept")):
        event = {"tenant": tenant, "eventId": id_, "routingKey": "k", "payload": payload}
        db.outbox_events.insert_one(event)
    drain()
    admin.for_tenant("*").events.erase_payload(ref=admin.for_tenant("acme").events.get("7").ref)
    assert traces(db) == set()
    assert admin.for_tenant("other").events.get("7").payload == "kept"


@pytest.fixture
def customer(admin, db, drain, receiver):
    """A tenant named by an ObjectId, with `TEXT` wherever it can go, and a neighbour."""
    receiver.respond = lambda request: (500, {}, request.body.decode())

    @handler("shared", keys="#", tenant="*")
    def quote(event):
        raise ValueError(event.body.decode())

    name = str(ObjectId())
    for tenant, text in ((name, TEXT), (name[:-1], "neighbour")):
        one = admin.for_tenant(tenant)
        one.endpoints.add(text, receiver.url(f"/{text}"), keys=["#", text])
        one.exchanges.add(text)
        one.queues.add(text)
        one.queues.bind(text, URL, source=text, key=text, method="POST")
        one.tokens.create(text)
        admin.tenants.set_limits(tenant, publish_rate=5)
        for number in range(3):
            one.events.publish(text, text, event_id=f"{text}-{number}", ordering_key=text)
    db.outbox_events.insert_one({"tenant": name, "payload": TEXT})
    drain(max_attempts=1)
    db.outbox_events.insert_one({"tenant": ObjectId(name), "routingKey": "k", "payload": TEXT})
    return name


def test_erasing_a_tenant_resumes_after_a_crash_and_spares_the_rest(
    admin, db, customer, monkeypatch
):
    neighbour = list(admin.tenants.export(customer[:-1]))
    assert len(traces(db)) >= 9
    with monkeypatch.context() as crashing:
        crashing.setattr(Erasure, "remove_deliveries", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            admin.tenants.erase(customer)
    assert admin.tenants.being_erased() == [customer]
    assert not admin.for_tenant(customer).tokens.list().items

    steps = []
    assert admin.tenants.erase(customer, progress=steps.append) == steps[-1] == Erased(deliveries=6)
    assert traces(db) == set()
    assert traces(db, customer) == {"outbox_audit"}
    assert admin.tenants.being_erased() == []
    assert next(iter(admin.for_tenant(customer).audit_log.list())).action == "tenant.erased"
    after = list(admin.tenants.export(customer[:-1]))
    assert [one for one in after if one["type"] not in ("audit", "end")] == [
        one for one in neighbour if one["type"] not in ("audit", "end")
    ]


@pytest.fixture
def passes(monkeypatch):
    """Has an item for each pass that an erasure has made over the tenant."""
    made, remove = [], Erasure.remove_deliveries
    monkeypatch.setattr(Erasure, "remove_deliveries", lambda *a: made.append(remove(*a)))
    return made


def test_an_erasure_waits_for_the_deliveries_of_a_claimed_event(admin, db, store, passes):
    until = store.clock.now() + timedelta(hours=1)
    for name, expiry in (("live", until), ("dead", until - timedelta(hours=2))):
        claim = {"status": "CLAIMED", "claimExpiresAt": expiry}
        db.outbox_events.insert_one({"_id": name, "tenant": "acme", "payload": TEXT} | claim)
    with ThreadPoolExecutor() as pool:
        erasing = pool.submit(admin.tenants.erase, "acme")
        wait_for(lambda: len(passes) > 3 or erasing.done())
        assert not erasing.done()
        assert (db.outbox_events.distinct("_id"), traces(db)) == (["live"], set())
        db.outbox_deliveries.insert_one(
            {"_id": "late", "tenant": "acme", "endpoint": "shared", "attempts": 0}
        )
        db.outbox_events.update_one({}, {"$set": {"status": "ROUTED"}})
        assert erasing.result() == Erased(events=2, deliveries=1)
    assert traces(db, "acme") == {"outbox_audit"}


def test_an_erasure_waits_for_a_change_under_way_and_refuses_new_ones(
    admin, db, passes, monkeypatch
):
    acme, insert = admin.for_tenant("acme"), ExchangeCatalog.insert
    with ThreadPoolExecutor() as pool:
        erasing = []

        def insert_late(*arguments):
            erasing.append(pool.submit(admin.tenants.erase, "acme"))
            wait_for(lambda: len(passes) > 2 or erasing[0].done())
            for change in (lambda: acme.endpoints.add("a", URL), lambda: acme.events.publish("k")):
                with pytest.raises(Conflict, match="being erased"):
                    change()
            return insert(*arguments)

        monkeypatch.setattr(ExchangeCatalog, "insert", insert_late)
        acme.exchanges.add(TEXT)
        erasing[0].result()
    assert (traces(db), traces(db, "acme")) == (set(), {"outbox_audit"})


def test_a_token_can_be_revoked_while_an_erasure_is_unfinished(admin, store):
    acme = admin.for_tenant("acme")
    new = acme.tokens.create(TEXT)
    store.tenants.begin_erasure("acme", store.clock.now())
    acme.tokens.revoke(new.id)
    assert admin.tokens.verify(new.token) is None
    entry = only(acme.audit_log.list(action="token.revoked"))
    assert (entry.subject, entry.details) == ("", {})


def test_an_event_that_is_written_just_after_an_erasure_is_taken_back(admin, db, monkeypatch):
    write = Writer.write

    def write_late(*arguments):
        admin.tenants.erase("acme")
        return write(*arguments)

    request = admin.acting_for(None, "api").for_tenant("acme")
    monkeypatch.setattr(Writer, "write", write_late)
    with pytest.raises(Conflict, match="erased"):
        request.events.publish("k", TEXT)
    assert traces(db) == set()


def test_a_late_count_makes_no_chart_point_for_an_erased_tenant(admin, db, store):
    sampled_at = store.clock.now() - timedelta(seconds=1)
    for tenant in ("acme", "zeta"):
        store.stats.attempt(tenant, "succeeded", 0.1, None)
    admin.tenants.erase("acme")
    store.stats.flush(store.clock.now())
    store.stats.series.note_backlogs({"acme": (1, 1.0), "zeta": (1, 1.0)}, sampled_at)
    assert (traces(db, "acme"), traces(db, "zeta")) == ({"outbox_audit"}, {"outbox_series"})


def test_an_export_has_the_whole_history_and_nothing_else(admin, db, customer, monkeypatch):
    monkeypatch.setattr("outbox.manage.export._PAGE", 2)
    *records, end = admin.tenants.export(customer)
    assert end["type"] == "end"
    assert sum(end["data"].values()) == len(records)
    owned = {"tenant": {"$in": [customer, ObjectId(customer)]}}
    assert end["data"]["event"] == db.outbox_events.count_documents(owned)
    assert (end["data"]["delivery"], end["data"]["attempt"], end["data"]["endpoint"]) == (6, 6, 2)
    assert sum(one["data"].get("payload") == TEXT for one in records) == 5
    assert sum(one["data"].get("response") == TEXT for one in records) == 3
    text = json.dumps(records)
    assert "neighbour" not in text
    assert admin.for_tenant(customer).endpoints.secret(TEXT) not in text
