"""The real app under Uvicorn on loopback, and a client for it."""

import socket
import threading

import requests
import uvicorn

from outbox.settings import Settings
from outbox.web.server import make_server
from tests.support.waiting import wait_for

ADMIN_TOKEN = "the-administrators-token-for-tests"


class Client(requests.Session):
    def __init__(self, port, token):
        super().__init__()
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.trust_env = False
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    def request(self, method, url, **options):
        """A path without a leading slash is under /api/v1."""
        path = url if url.startswith("/") else f"/api/v1/{url}"
        return super().request(method, self.url + path, **{"timeout": 60, **options})

    def using(self, token):
        return Client(self.port, token)


class Server:
    def __init__(self, served):
        """`served` is the settings of our app, or an app that holds ours."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        self._server = (
            make_server(served)
            if isinstance(served, Settings)
            else uvicorn.Server(uvicorn.Config(served, log_config=None))
        )
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_for(lambda: self._server.started, interval=0.005)

    def client(self, token):
        return Client(self._port, token)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def problem(response, status):
    """Check that the answer is an RFC 9457 problem, and return its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert (body["type"], body["status"]) == ("about:blank", status)
    assert body["title"]
    return body["detail"]
