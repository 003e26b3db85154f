"""Requests whose body arrives late, and responses that nobody reads."""

import http.client
import json

import pytest

from outbox.manage.tokens import Tokens
from outbox.web.api.tenants import MAX_EXPORTS
from outbox.web.protocol import BoundedProtocol
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, ok, problem

EVENT = {"routingKey": "k"}


@pytest.mark.parametrize(
    ("path", "body"),
    [("events", EVENT), ("event-batches", {"events": [EVENT]}), ("exchanges", {"name": "late"})],
)
def test_a_request_that_outlasts_its_tenants_erasure_is_refused(
    serve, admin, db, monkeypatch, path, body
):
    verified, verify = [], Tokens.verify_many
    monkeypatch.setattr(Tokens, "verify_many", lambda *a: (verify(*a), verified.append(1))[0])
    api, text = serve(), json.dumps(body).encode()
    token = admin.for_tenant("acme").tokens.create().token
    slow = http.client.HTTPConnection("127.0.0.1", api.port, timeout=60)
    headers = {"Authorization": f"Bearer {token}", "Content-Length": str(len(text))}
    slow.request("POST", f"/api/v1/{path}", text[:1], headers)
    wait_for(lambda: verified)
    ok(api.delete("tenants/acme"), 204)
    slow.send(text[1:])
    assert slow.getresponse().status == 409
    slow.close()
    assert db.outbox_events.count_documents({}) == db.outbox_exchanges.count_documents({}) == 0
    ok(api.post(f"{path}?tenant=acme", json=body), 201 if path == "exchanges" else 202)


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
