"""The producer's side. It needs PyMongo, and loads neither Celery nor a web server."""

from outbox.publishing.documents import MAX_BATCH, MAX_BATCH_BYTES, NewEvent
from outbox.publishing.outbox import AsyncOutbox, Outbox

__all__ = ["MAX_BATCH", "MAX_BATCH_BYTES", "AsyncOutbox", "NewEvent", "Outbox"]
