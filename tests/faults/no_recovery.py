"""For OUTBOX_HANDLERS: the worker ignores recovery's ticks."""

from outbox.celery.node import Node

Node.recover = lambda self: "skipped"
