"""The Celery side: `celery -A tasks worker`, `celery -A tasks beat`, `celery -A tasks flower`."""

from outbox.celery.application import app
from outbox.celery.tasks import deliver, poll, recover

__all__ = ["app", "deliver", "poll", "recover"]
