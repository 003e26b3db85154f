"""The Celery side: `install(app)` for an app of your own, and the ready-made `app`.

Both load on first use: the ready-made app reads the settings, and exits if they are wrong.
"""

from typing import TYPE_CHECKING

from outbox import lazy

if TYPE_CHECKING:
    from outbox.celery.installing import install as install
    from outbox.endpoints.task.transaction import transaction as transaction
else:
    __getattr__ = lazy.loader(__name__)

__all__ = ["install", "transaction"]
