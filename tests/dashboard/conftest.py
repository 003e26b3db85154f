import pytest

from outbox import Admin, handlers, testing
from tests.dashboard.visitor import Visitor
from tests.web.server import ADMIN_TOKEN, Server


@pytest.fixture
def admin(settings):
    with Admin.connect(settings) as admin:
        yield admin


@pytest.fixture
def drain(db, settings, monkeypatch):
    """Deliver all that is due. A failure is final, or with `retries` is retried in an hour."""
    monkeypatch.setattr(handlers, "declared", {})

    def run(retries=0):
        limits = {"max_attempts": retries + 1, "retry_initial": 3600, "retry_max": 3600}
        return testing.drain(db, **dict(settings) | limits)

    return run


@pytest.fixture
def serve(settings):
    """Start a server with changed settings, and return its URL."""
    servers = []

    def start(**changes):
        values = dict(settings) | {"api_token": ADMIN_TOKEN} | changes
        servers.append(Server(type(settings)(**values)))
        return servers[-1].client(None).url

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture
def operator(site):
    return Visitor(site).sign_in(ADMIN_TOKEN)
