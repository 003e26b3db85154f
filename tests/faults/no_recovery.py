"""For OUTBOX_HANDLERS: the worker ignores recovery's ticks."""

from tasks.node import Node

Node.recover = lambda self: "skipped"
