"""The outbox for Django on django-mongodb-backend: each call joins the current atomic block.

The names load on first use, so that `"outbox.django"` may stand in INSTALLED_APPS.
"""

from typing import TYPE_CHECKING

from outbox import lazy

if TYPE_CHECKING:
    from outbox.django.handlers import handler as handler
    from outbox.django.producer import enqueue as enqueue
    from outbox.django.producer import publish as publish
else:
    __getattr__ = lazy.loader(__name__)

__all__ = ["enqueue", "handler", "publish"]
