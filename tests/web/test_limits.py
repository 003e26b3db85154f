import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from outbox.local.ports import free_port
from outbox.web import app, bodies, protocol
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, ok, problem

KEY = {"x-wq-rkey": "k"}
EVENT = {"routingKey": "k", "eventId": "e"}


def answer_to_unfinished(api, path, headers, start, token=ADMIN_TOKEN):
    """The rest of the body never comes, so an answer shows that the server did not wait for it."""
    with closing(http.client.HTTPConnection("127.0.0.1", api.port, timeout=30)) as connection:
        connection.putrequest("POST", path)
        for name, value in (KEY | headers | {"Authorization": f"Bearer {token}"}).items():
            connection.putheader(name, value)
        connection.endheaders(start)
        response = connection.getresponse()
        return response.status, json.load(response)["detail"]


def test_a_body_is_refused_while_it_is_read(serve, db, monkeypatch):
    api = serve(max_payload=1000)
    chunked, huge = {"Transfer-Encoding": "chunked"}, {"Content-Length": str(10**12)}
    limits = {"/exchange/events": 1000, "/api/v1/events": 67_536, "/api/v1/endpoints": 524_288}
    for path, limit in limits.items():
        chunk = b"%x\r\n%s\r\n" % (limit + 1, b" " * (limit + 1))
        for headers, start in ((chunked, chunk), (huge, b"")):
            status, detail = answer_to_unfinished(api, path, headers, start)
            assert (status, f"{limit:,} bytes" in detail) == (413, True)
        assert answer_to_unfinished(api, path, chunked, b"", token="guess")[0] == 401
    assert answer_to_unfinished(api, "/api/v1/event-batches", huge, b"")[0] == 413
    with monkeypatch.context() as impatient:
        impatient.setattr(bodies, "BODY_TIMEOUT", 0.05)
        assert answer_to_unfinished(api, "/exchange/events", chunked, b"1\r\nx\r\n")[0] == 408
    assert db.outbox_events.count_documents({}) == 0
    ok(api.post("/exchange/events", headers=KEY, data=iter([b"x" * 500] * 2)), 202)
    assert "1,000" in problem(api.post("events", json=EVENT | {"payload": "x" * 1001}), 413)


def test_each_limit_is_named(api):
    deep = b'{"routingKey": "k", "payload": ' + b"[" * 30_000 + b"]" * 30_000 + b"}"
    many = {f"x-{number}": "1" for number in range(200)}
    answers = [
        (api.post("event-batches", json={"events": [EVENT] * 1001}), 413, "1,000 events"),
        (api.post("events", data=deep), 413, "nested"),
        (api.post("events", json={"routingKey": "k" * 256}), 413, "255"),
        (api.post("/exchange/events", headers=KEY | {"x-a": "a" * 30_000}), 413, "limit"),
        (api.get("events", headers={"x-a": "a" * 200_000}), 400, "32,768"),
        (api.get("events", headers=many), 400, "128"),
        (api.get("events", params={"cursor": "a" * 9000}), 400, "8,192"),
        (api.get("events?limit=1001"), 400, "1000"),
        (api.post(f"/queue/{'q' * 129}"), 400, "128"),
    ]
    for answer, status, words in answers:
        assert words in problem(answer, status)
    ok(api.post("event-batches", json={"events": [{"routingKey": "k"}] * 1000}), 202)


def test_without_mongodb_a_crowd_gets_503_and_does_not_queue_up(serve, monkeypatch):
    monkeypatch.setattr(app, "MAX_AT_ONCE", 2)
    api = serve(mongo_url=f"mongodb://127.0.0.1:{free_port()}/away", mongo_timeout=0.3)

    def publish(number):
        client = api.using(ADMIN_TOKEN if number % 3 else f"obx_{'0' * 16}_{'0' * 64}")
        if number % 2:
            return client.post("/exchange/events", headers=KEY)
        return client.post(f"events?tenant=t{number}", json=EVENT)

    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(publish, range(24)))
    assert any("not begun" in detail for detail in [problem(one, 503) for one in answers])
    assert {answer.headers["retry-after"] for answer in answers} == {"1"}


@contextmanager
def failing(client, **how):
    data = {"failCommands": ["insert", "update"], "appName": "celery-mongo-outbox", **how}
    client.admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=data)
    try:
        yield
    finally:
        client.admin.command("configureFailPoint", "failCommand", mode="off")


@pytest.mark.parametrize(
    "how",
    [
        {"closeConnection": True},
        {"writeConcernError": {"code": 64, "errmsg": "waiting for replication timed out"}},
    ],
)
def test_a_write_that_mongodb_does_not_confirm_is_never_a_202(serve, admin, mongo_client, how):
    admin.events.list()
    api = serve(mongo_timeout=1.5)
    wait_for(lambda: api.post("events", json={"routingKey": "k"}).ok)
    with failing(mongo_client, **how):
        assert "try again" in problem(api.post("events", json=EVENT), 503)
    wait_for(lambda: api.post("events", json=EVENT).status_code == 202)
    assert len(admin.events.list(event_id="e").items) == 1


def test_a_missing_secret_key_is_named(serve):
    answer = serve(secret_key=None).post("endpoints", json={"name": "a", "url": "http://127.0.0.1"})
    assert "OUTBOX_SECRET_KEY" in problem(answer, 503)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("path", ["/api/v1/portal-links", "/exchange/events"])
def test_a_request_whose_body_the_parser_drops_is_not_carried_out(api, db, path, is_chunked):
    body = '{"readOnly": true}'
    framing = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {len(body)}"
    head = [f"POST {path} HTTP/1.1", "Host: a", f"Authorization: Bearer {ADMIN_TOKEN}"]
    head += ["x-wq-rkey: k", "Connection: Upgrade", "Upgrade: h2c", framing, ""]
    lines = [*head, f"{len(body):x}", body, "0", "", ""] if is_chunked else [*head, body]
    with socket.create_connection(("127.0.0.1", api.port), 60) as connection:
        connection.sendall("\r\n".join(lines).encode())
        with connection.makefile("rb") as stream:
            answer = stream.read()
    assert answer.startswith(b"HTTP/1.1 400")
    assert b"without the header Upgrade" in answer
    assert db.outbox_tokens.count_documents({}) == db.outbox_events.count_documents({}) == 0


def test_nothing_after_a_request_to_upgrade_is_taken_for_another_request(api):
    with socket.create_connection(("127.0.0.1", api.port), 60) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
        with connection.makefile("rb") as stream:
            assert b"connection: close" in stream.read()


def test_a_connection_that_sends_half_a_head_is_closed(api, monkeypatch):
    """This also fails if Uvicorn stops calling the methods that `BoundedProtocol` overrides."""
    whole, half = b"GET /livez HTTP/1.1\r\nHost: a\r\n\r\n", b"GET /livez HTTP/1.1\r\nHos"
    refused = b"POST /api/v1/events HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n"

    def connect(start):
        connection = sockets.enter_context(socket.create_connection(("127.0.0.1", api.port), 60))
        connection.sendall(start)
        return connection

    def until_closed(connection):
        with connection.makefile("rb") as stream:
            return stream.read()

    with ExitStack() as sockets:
        endless = connect(half + b"t: " + b"a" * protocol.MAX_HEAD_BYTES)
        assert b"32,768" in endless.recv(1000)
        monkeypatch.setattr(protocol, "HEADER_TIMEOUT", 2)
        for start in (whole, refused):
            kept_alive = connect(start)
            assert kept_alive.recv(9) == b"HTTP/1.1 "
            kept_alive.sendall(half if start is whole else b"{")
            assert b"HTTP" not in until_closed(kept_alive)
        slow_body = connect(refused[:-2] + f"Authorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode())
        silent = [connect(half if number else b"") for number in range(250)]
        assert set(map(until_closed, silent)) == {b""}
        slow_body.sendall(b"{}       ")
        assert slow_body.recv(12) == b"HTTP/1.1 400"
