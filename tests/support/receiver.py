"""A webhook receiver on loopback that records requests and answers as a test tells it to."""

import json
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from tests.support.waiting import wait_for


@dataclass(frozen=True)
class Request:
    method: str
    target: str  # as on the wire, with the query
    headers: Message  # any case; `get_all` shows repeats
    body: bytes
    arrived: float  # time.monotonic()

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def webhook_id(self):
        return self.headers["webhook-id"]

    def json(self):
        return json.loads(self.body)


class Receiver:
    """Set `respond` to a function from a request to a status, or to (status, headers, body).

    It may block. `peak[path]` is the most requests that were ever waiting for it at once.
    """

    def __init__(self, port=0):
        self.respond = lambda request: 200
        self.peak = Counter()
        self._active = Counter()
        self._requests = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.receiver = self
        self._server.connections = set()
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def url(self, path="/"):
        return f"http://127.0.0.1:{self.port}{path}"

    @property
    def requests(self):
        with self._lock:
            return list(self._requests)

    def wait_for(self, count, timeout=60, path=None):
        """Wait for at least `count` requests, and return all that have come."""

        def seen():
            return [request for request in self.requests if path in (None, request.path)]

        wait_for(lambda: len(seen()) >= count, timeout, lambda: f"{count} requests ({len(seen())})")
        return seen()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def recording(self, request):
        path = request.path
        with self._lock:
            self._requests.append(request)
            self._active[path] += 1
            self.peak[path] = max(self.peak[path], self._active[path])
        try:
            yield
        finally:
            with self._lock:
                self._active[path] -= 1


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 2048

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # The head and the body go out together, since a late body is not waited for.

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def answer(self):
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError("the sender went away in mid-request")
        target = self.requestline.split()[1]
        request = Request(self.command, target, self.headers, body, time.monotonic())
        with self.server.receiver.recording(request):
            reply = self.server.receiver.respond(request)
        status, headers, content = (reply, {}, b"") if isinstance(reply, int) else reply
        content = content.encode() if isinstance(content, str) else content
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if content and self.command != "HEAD":
            self.wfile.write(content)

    do_DELETE = do_GET = do_HEAD = do_OPTIONS = do_PATCH = do_POST = do_PUT = answer
