"""What each answer, and each way of not answering, comes to."""

import asyncio
import errno
import socket
import time
import tracemalloc
from datetime import UTC, datetime

import pytest

from outbox.endpoints.redaction import Redactor
from outbox.endpoints.webhook import connections
from outbox.endpoints.webhook import sender as webhook
from outbox.model.reply import MAX_EXCERPT, Outcome
from tests.support.wire import OK, raw_server, says

OUTCOMES = {
    Outcome.SUCCEEDED: (200, 202, 204, 299),
    Outcome.GONE: (410,),
    Outcome.DECLINED: (400, 409, 413, 415, 422),
    Outcome.FAILED: (304, 401, 404, 429, 500, 503),
}


@pytest.mark.parametrize(("outcome", "statuses"), OUTCOMES.items())
def test_the_status_decides(rig, receiver, outcome, statuses):
    receiver.respond = lambda request: int(request.path[1:])
    replies = [rig.send(receiver.url(f"/{status}")) for status in statuses]
    assert [(r.outcome, r.status_code) for r in replies] == [(outcome, s) for s in statuses]


@pytest.mark.parametrize(
    ("body", "excerpt"),
    [
        (b"", ""),
        (b"\0\xff", "\ufffd\ufffd"),
        (b"$$x $5", "$$x $5"),
        (b"\xff" * 999, "\ufffd" * 341),
    ],
    ids=["none", "binary", "dollars", "grows when decoded"],
)
def test_any_body_gives_an_excerpt_that_can_be_stored(rig, receiver, body, excerpt):
    receiver.respond = lambda request: (200, {"Content-Encoding": "gzip"}, body)
    reply = rig.send(receiver.url())
    assert (reply.outcome, reply.excerpt, len(receiver.requests)) == (Outcome.SUCCEEDED, excerpt, 1)


def test_a_huge_body_is_not_read(rig, receiver):
    body = b"x" * 20_000_000
    receiver.respond = lambda request: (200, {}, body)
    tracemalloc.start()
    try:
        reply = rig.send(receiver.url())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (reply.outcome, reply.excerpt) == (Outcome.SUCCEEDED, "x" * MAX_EXCERPT)
    assert len(receiver.requests) == 1
    assert peak < 4_000_000


def test_a_body_that_stalls_does_not_undo_a_success(rig, monkeypatch):
    monkeypatch.setattr(webhook, "BODY_WAIT_SECONDS", 0.05)

    def stall(connection, head):
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nthanks")
        return True

    with raw_server(stall) as server:
        replies = [rig.send(server.url) for _ in range(2)]
    assert {(reply.outcome, reply.excerpt) for reply in replies} == {(Outcome.SUCCEEDED, "thanks")}
    assert server.connections == 2


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\ncut",
        b"HTTP/1.0 200 OK\n\nends at the hang-up",
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\nContent-Security-Policy: " + b"x" * 20_000 + b"\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nlonger than it said",
        b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnot a chunk",
        b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX Served By: a\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nno colon\r\n\r\n",
        b"HTTP/1.1 204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    ],
    ids=lambda answer: answer[9:60].decode(),
)
def test_a_sloppy_2xx_is_a_success(rig, answer, monkeypatch):
    monkeypatch.setattr(webhook, "BODY_WAIT_SECONDS", 0.05)
    with raw_server(says(answer)) as server:
        assert rig.send(server.url).outcome is Outcome.SUCCEEDED


def test_the_late_body_of_a_204_is_not_taken_for_the_next_answer(rig):
    def late(connection, head):
        before = b"{}" if len(server.heads) > server.connections else b""
        connection.sendall(before + b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n")
        return True

    with raw_server(late) as server:
        assert [rig.send(server.url).status_code for _ in range(3)] == [204] * 3


def test_a_sloppy_answer_has_the_status_of_its_own_request_and_never_the_proxys(make_rig):
    answers = iter(
        [OK, b"HTTP/1.1 503 Busy\r\nno colon\r\n\r\n", b"HTTP/1.1 200 OK\r\nno colon\r\n\r\n"]
    )
    with raw_server(lambda connection, head: connection.sendall(next(answers)) or True) as server:
        rig = make_rig()
        assert [rig.send(server.url).status_code for _ in range(2)] == [200, 503]
        tunnelled = make_rig(proxy_url=server.url).send(f"https://127.0.0.1:{server.port}/")
    assert tunnelled.outcome is Outcome.FAILED


def test_masking_one_credential_uncovers_no_part_of_another():
    redact = Redactor(["opensesame", "a longer padding=o"])
    assert redact("? a longer padding=opensesame, opensesame") == "? ***, ***"


def test_an_echoed_path_token_is_masked(rig, receiver):
    receiver.respond = lambda request: (404, {}, f"Cannot POST {request.target}")
    assert rig.send(receiver.url("/hooks/a8Xk2LmQ9zPw")).excerpt == "Cannot POST /hooks/***"


def test_dripped_headers_are_cut_off_at_the_deadline(make_rig):
    def drip(connection, head):
        for byte in b"HTTP/1.1 200 OK\r\nX-Slow: " + b"x" * 200 + b"\r\n\r\n":
            connection.sendall(bytes([byte]))
            time.sleep(0.05)

    with raw_server(drip) as server:
        reply = make_rig(request_timeout=0.3).send(server.url)
    assert (reply.outcome, reply.error) == (Outcome.FAILED, "timed out after 0.3s")


def test_a_redirect_is_shown_without_credentials_and_not_followed(rig, receiver):
    receiver.respond = lambda request: (301, {"Location": "/new" + request.target}, "")
    reply = rig.send(receiver.url("/h?token=s3cr%2Ft"))
    assert (reply.outcome, reply.summary) == (Outcome.FAILED, "HTTP 301")
    assert reply.detail.endswith("Location: /new/h?token=***")
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("padding", [0, MAX_EXCERPT - 10])
def test_an_echoed_token_is_masked_also_where_the_excerpt_ends(rig, receiver, padding):
    receiver.respond = lambda request: (500, {}, "." * padding + "tok_0123456789abcdef")
    headers = {"Authorization": "Bearer tok_0123456789abcdef"}
    assert rig.send(rig.endpoint(receiver.url(), headers=headers)).excerpt == "." * padding + "***"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("120", 120),
        ("99999999999", 3600),
        ("9" * 5000, 3600),
        ("Wed, 01 Jan 2020 00:02:00 GMT", 120),
        ("Wed Jan  1 00:02:00 2020", 120),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 3600),
        *((junk, None) for junk in ("-1", "0", "inf", "nan", "1e3", "", "1 Jan 1999 00:00 GMT")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_retry_after(rig, receiver, value, seconds):
    receiver.respond = lambda request: (int(request.path[1:]), {"Retry-After": value}, "")
    now = datetime(2020, 1, 1, tzinfo=UTC)
    waits = [rig.send(receiver.url(path), now).retry_after for path in ("/429", "/503", "/500")]
    assert waits == [seconds, seconds, None]


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_a_connection_is_reused_and_a_dropped_request_is_not_sent_again(rig, method):
    def answer_once(connection, head):
        if len(server.heads) == 1:
            connection.sendall(OK)
            return True
        return False

    with raw_server(answer_once) as server:
        endpoint = rig.endpoint(server.url, method=method)
        outcomes = [rig.send(endpoint).outcome for _ in range(2)]
    assert outcomes == [Outcome.SUCCEEDED, Outcome.FAILED]
    assert [head.split()[0] for head in server.heads] == [method, method]
    assert server.connections == 1


def test_an_answer_that_is_not_http_fails_without_the_url(rig):
    with raw_server(says(b"220 mail ready\r\n\r\n")) as server:
        reply = rig.send(server.url + "private-path")
    assert (reply.outcome, reply.status_code) == (Outcome.FAILED, None)
    assert reply.error == "the answer is not valid HTTP: 220 mail ready"


def test_a_closed_port_fails(rig):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        reply = rig.send(f"http://127.0.0.1:{unheard.getsockname()[1]}/")
    assert (reply.outcome, reply.summary) == (Outcome.FAILED, "cannot connect")


def test_running_out_of_files_is_not_the_endpoints_fault(make_rig, receiver, monkeypatch):
    def no_socket(self, info):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(connections.Connections, "_guarded_socket", no_socket)
    assert make_rig().send(receiver.url()).outcome is Outcome.UNAVAILABLE


def test_cancellation_passes_through(rig):
    async def cancel_in_flight():
        task = asyncio.create_task(rig.sending(rig.endpoint(server.url)))
        while not server.heads:
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    with raw_server(lambda connection, head: True) as server, pytest.raises(asyncio.CancelledError):
        rig.run(cancel_in_flight())
