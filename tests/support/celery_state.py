"""A fixture for tests that make Celery apps in the test's own process."""

import pytest
from celery import _state

from outbox.endpoints.handler import celery_app


@pytest.fixture
def celery_state(monkeypatch):
    """Afterwards no app of the test's is installed, current or the default."""
    monkeypatch.setattr(celery_app, "installed", None)
    monkeypatch.setattr(_state, "default_app", None)
    monkeypatch.setattr(_state._tls, "current_app", None)
