import pytest

from outbox import Admin, handlers, testing


@pytest.fixture
def admin(settings):
    with Admin.connect(settings) as admin:
        yield admin


@pytest.fixture
def drain(db, settings, monkeypatch):
    """Deliver all that is due. One failure is final, unless the test says otherwise."""
    monkeypatch.setattr(handlers, "declared", {})
    return lambda **changes: testing.drain(db, **settings.given | {"max_attempts": 1} | changes)
