"""Requests whose body arrives late, and responses that nobody reads."""

import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from starlette.requests import Request

from outbox.manage.deliveries import Deliveries
from outbox.manage.endpoints import Endpoints
from outbox.manage.tokens import Tokens
from outbox.manage.views import Replayed
from outbox.web import bodies
from outbox.web.api.tenants import MAX_EXPORTS
from outbox.web.protocol import BoundedProtocol
from outbox.web.slots import MAX_AT_ONCE, RequestSlots
from tests.dashboard.visitor import Visitor
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, ok, problem

EVENT = {"routingKey": "k"}


@pytest.mark.parametrize("ending", ["revoked", "erased"])
@pytest.mark.parametrize(
    ("path", "body"),
    [("events", EVENT), ("event-batches", {"events": [EVENT]}), ("exchanges", {"name": "late"})],
)
def test_a_request_that_outlasts_its_token_or_its_tenant_is_refused(
    serve, admin, db, monkeypatch, path, body, ending
):
    reading, stream = [], Request.stream
    monkeypatch.setattr(Request, "stream", lambda self: reading.append(1) or stream(self))
    api, text, acme = serve(), json.dumps(body).encode(), admin.for_tenant("acme")
    token = acme.tokens.create().token if ending == "revoked" else ADMIN_TOKEN
    slow = http.client.HTTPConnection("127.0.0.1", api.port, timeout=60)
    headers = {"Authorization": f"Bearer {token}", "Content-Length": str(len(text))}
    slow.request("POST", f"/api/v1/{path}?tenant=acme", text[:1], headers)
    wait_for(lambda: reading)
    ok(api.delete(f"tokens/{token}?tenant=acme" if ending == "revoked" else "tenants/acme"), 204)
    slow.send(text[1:])
    assert slow.getresponse().status == (401 if ending == "revoked" else 409)
    slow.close()
    assert db.outbox_events.count_documents({}) == db.outbox_exchanges.count_documents({}) == 0
    ok(api.post(f"{path}?tenant=acme", json=body), 201 if path == "exchanges" else 202)


@pytest.mark.parametrize(
    ("path", "body"), [("events", EVENT), ("event-batches", {"events": [EVENT]})]
)
def test_a_token_that_is_revoked_while_its_request_waits_for_a_slot_is_refused(
    api, admin, db, monkeypatch, path, body
):
    token, share_of = admin.tokens.create().token, RequestSlots.share_of

    def revoke_first(slots, sender):
        if sender:
            admin.tokens.revoke(token)
        return share_of(slots, sender)

    monkeypatch.setattr(RequestSlots, "share_of", revoke_first)
    problem(api.using(token).post(path, json=body), 401)
    assert db.outbox_events.count_documents({}) == 0


def test_a_page_looks_its_session_up_again_only_after_a_wait(serve, admin, monkeypatch):
    monkeypatch.setattr("outbox.web.app.MAX_AT_ONCE", 2)  # So a tenant's share is one slot.
    token = admin.tokens.create()
    visitor = Visitor(serve().url).sign_in(token.token)
    lookups, verify = [], Tokens.verify
    monkeypatch.setattr(Tokens, "verify", lambda *a: lookups.append(verify(*a)) or lookups[-1])
    visitor.open("/ui/events")
    assert len(lookups) == 1

    begun, may_end, list_ = threading.Event(), threading.Event(), Endpoints.list
    monkeypatch.setattr(
        Endpoints, "list", lambda *a, **k: begun.set() or (may_end.wait() and list_(*a, **k))
    )
    waiting, share_of = [], RequestSlots.share_of
    with ThreadPoolExecutor(2) as threads:
        try:
            threads.submit(visitor.open, "/ui/endpoints")
            wait_for(begun.is_set)
            monkeypatch.setattr(
                RequestSlots, "share_of", lambda *a: waiting.append(1) or share_of(*a)
            )
            second = threads.submit(visitor.open, "/ui/events")
            wait_for(lambda: waiting)
            admin.tokens.revoke(token.id)
        finally:
            may_end.set()
    assert second.result().path.startswith("/ui/sign-in")


def test_one_tenants_long_requests_leave_room_for_anothers_large_body(api, admin, monkeypatch):
    begun, may_end = [], threading.Event()

    def long_replay(*_, **__):
        begun.append(1)
        may_end.wait()
        return Replayed()

    monkeypatch.setattr(Deliveries, "replay_matching", long_replay)
    acme, padded = admin.for_tenant("acme"), " " * 100_000 + "{}"
    token = acme.tokens.create().token
    with ThreadPoolExecutor(4) as threads:
        try:
            for _ in range(4):
                threads.submit(api.using(token).post, "delivery-replays", data=padded)
            wait_for(lambda: len(begun) >= 2)
            ok(api.post("events", json=EVENT | {"payload": "x" * 100_000}), 202)
            assert len(begun) == 2
        finally:
            may_end.set()
    acme.endpoints.add_pull("jobs")
    consumer = api.using(acme.endpoints.secret("jobs"))
    assert "1,024" in problem(consumer.post("endpoints/jobs/receive", data=padded), 413)


def assert_half_of_the_slots_stay_free(monkeypatch, section, method, crowd, bystander):
    """Each of the crowd's requests hangs in `method`, until the bystander has been served."""
    begun, may_end, call = [], threading.Event(), getattr(section, method)

    def hang(*arguments, **options):
        begun.append(1)
        may_end.wait()
        return call(*arguments, **options)

    monkeypatch.setattr(section, method, hang)
    with ThreadPoolExecutor(MAX_AT_ONCE) as threads:
        try:
            for _ in range(MAX_AT_ONCE):
                threads.submit(crowd)
            wait_for(lambda: len(begun) >= MAX_AT_ONCE // 2)
            ok(bystander())
            assert len(begun) == MAX_AT_ONCE // 2
        finally:
            may_end.set()


def test_one_tenants_requests_leave_slots_for_the_others(api, admin, monkeypatch):
    token = admin.for_tenant("acme").tokens.create().token
    assert_half_of_the_slots_stay_free(
        monkeypatch,
        Deliveries,
        "replay_matching",
        crowd=lambda: api.using(token).post("delivery-replays", json={}),
        bystander=lambda: api.get("endpoints"),
    )


def test_one_tenants_pages_leave_slots_for_the_others(api, admin, monkeypatch):
    link = admin.for_tenant("acme").tokens.create_portal_link(base_url=api.url)
    home = Visitor(api.url).open("/portal", token=link.token)
    assert_half_of_the_slots_stay_free(
        monkeypatch,
        Endpoints,
        "list",
        crowd=lambda: home.visitor.open(home.path),
        bystander=lambda: api.get("events"),
    )


def test_a_batch_of_a_caller_that_may_not_publish_is_not_even_read(api, admin, monkeypatch):
    monkeypatch.setattr(Request, "stream", lambda self: 1 / 0)
    reader = api.using(admin.tokens.create(scopes=["read"]).token)
    problem(reader.post("event-batches", json={"events": [EVENT]}), 403)


def test_each_sender_gets_half_of_the_room_for_bodies_and_gives_it_back(api, admin, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 480_000)
    customer = api.using(admin.for_tenant("acme").tokens.create().token)
    problem(api.post("/sources/acme/pay", data="x" * 250_000), 503)
    problem(customer.post("events", json=EVENT | {"payload": "x" * 11_000}), 503)
    for _ in range(3):
        problem(api.post("/sources/acme/pay", data="x" * 230_000), 401)
        ok(customer.post("events", json=EVENT | {"payload": "x" * 9_000}), 202)
    ok(api.post("events", json=EVENT | {"payload": "x" * 500_000}), 202)


def test_a_connection_that_queues_requests_without_end_is_closed(api):
    answers = b""
    with socket.create_connection(("127.0.0.1", api.port), timeout=60) as link:
        link.sendall(b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n" * 1000)
        with suppress(ConnectionResetError):
            while chunk := link.recv(65536):
                answers += chunk
    assert answers.count(b"HTTP/1.1 200") < 1000


@pytest.fixture
def stall(api, db):
    """Return a function that begins an export, which is larger than any socket's buffers."""
    db.outbox_events.insert_many([EVENT | {"payload": "x" * 1_000_000} for _ in range(16)])
    connections = []

    def begin():
        connections.append(reader := http.client.HTTPConnection("127.0.0.1", api.port, timeout=60))
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        reader.request("GET", "/api/v1/tenants/default/export", headers=headers)
        return reader.getresponse()

    yield begin
    for connection in connections:
        connection.close()


def test_only_a_few_exports_run_at_once(api, stall):
    readers = [stall() for _ in range(MAX_EXPORTS)]
    assert "exports are under way" in problem(api.get("tenants/other/export"), 503)
    ok(api.get("endpoints"))
    assert json.loads(readers[0].read().splitlines()[-1])["data"]["event"] == 16
    wait_for(lambda: api.get("tenants/other/export").ok)


@pytest.mark.parametrize("module", ["protocol", "api.tenants"])
def test_a_stalled_export_is_cut_off_and_frees_its_slot(api, stall, monkeypatch, module):
    monkeypatch.setattr(f"outbox.web.{module}.STALL_TIMEOUT", 0.2)
    lost, lose = [], BoundedProtocol.connection_lost
    monkeypatch.setattr(BoundedProtocol, "connection_lost", lambda *a: lost.append(lose(*a)))
    readers = [stall() for _ in range(MAX_EXPORTS)]
    if module == "protocol":
        wait_for(lambda: len(lost) == MAX_EXPORTS)
    wait_for(lambda: api.get("tenants/other/export").ok)
    assert [reader.status for reader in readers] == [200] * MAX_EXPORTS
