"""The public names that load on first use, so that a program pays only for what it uses."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# For each package, the names that each module gives it.
NAMES = {
    "outbox": {
        "errors": "BadSignature ConfigurationError Conflict Forbidden InvalidEvent InvalidInput "
        "NotFound OutboxError",
        "handlers": "Reject Retry handler",
        "inbox": "AsyncInbox Inbox InboxMessage",
        "manage": "Admin",
        "model.event": "Event",
        "publishing": "AsyncOutbox NewEvent Outbox",
    },
    "outbox.celery": {
        "celery.installing": "install",
        "celery.ready_made": "app",
        "endpoints.task.transaction": "transaction",
    },
    "outbox.django": {"django.handlers": "handler", "django.producer": "enqueue publish"},
}


def loader(package: str) -> Callable[[str], Any]:
    """Return the package's `__getattr__`."""

    def load(name: str) -> Any:
        for module, names in NAMES[package].items():
            if name in names.split():
                return getattr(import_module(f"outbox.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
