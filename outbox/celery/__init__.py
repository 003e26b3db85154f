"""The Celery side: `install(app)` for an app of your own, and the ready-made `app`.

Both load on first use: the ready-made app reads the settings, and exits if they are wrong.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outbox.celery.installing import install as install
    from outbox.endpoints.task.transaction import transaction as transaction

__all__ = ["install", "transaction"]

_HOMES = {
    "install": "outbox.celery.installing",
    "transaction": "outbox.endpoints.task.transaction",
    "app": "outbox.celery.ready_made",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
