"""For your tests: check what was published or enqueued, and deliver it without a worker."""

from outbox.testing.draining import Drained, drain, drain_async
from outbox.testing.events import assert_not_published, assert_published, published
from outbox.testing.tasks import EnqueuedTask, assert_enqueued, assert_not_enqueued, enqueued

__all__ = [
    "Drained",
    "EnqueuedTask",
    "assert_enqueued",
    "assert_not_enqueued",
    "assert_not_published",
    "assert_published",
    "drain",
    "drain_async",
    "enqueued",
    "published",
]
