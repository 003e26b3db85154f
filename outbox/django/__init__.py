"""The outbox for Django on django-mongodb-backend: each call joins the current atomic block.

The names load on first use, so that `"outbox.django"` may stand in INSTALLED_APPS.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outbox.django.handlers import handler as handler
    from outbox.django.producer import enqueue as enqueue
    from outbox.django.producer import publish as publish

__all__ = ["enqueue", "handler", "publish"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "handlers" if name == "handler" else "producer"
        return getattr(import_module(f"{__name__}.{home}"), name)
