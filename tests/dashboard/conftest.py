import pytest

from outbox import handlers, testing
from tests.dashboard.visitor import Visitor
from tests.web.conftest import admin, serve  # noqa: F401
from tests.web.server import ADMIN_TOKEN


@pytest.fixture
def drain(db, settings, monkeypatch):
    """Deliver all that is due. A failure is final, or with `retries` is retried in an hour."""
    monkeypatch.setattr(handlers, "declared", {})

    def run(retries=0):
        limits = {"max_attempts": retries + 1, "retry_initial": 3600, "retry_max": 3600}
        return testing.drain(db, **settings.given | limits)

    return run


@pytest.fixture
def site(serve):  # noqa: F811
    return serve().url


@pytest.fixture
def operator(site):
    return Visitor(site).sign_in(ADMIN_TOKEN)
