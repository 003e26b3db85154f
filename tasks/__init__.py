"""The Celery side: `celery -A tasks worker`, `celery -A tasks beat`, `celery -A tasks flower`."""

from tasks.application import app
from tasks.definitions import deliver, poll, recover

__all__ = ["app", "deliver", "poll", "recover"]
