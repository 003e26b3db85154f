"""Every query has its home here. The rest of the code calls named operations."""

from outbox.store.store import Store

__all__ = ["Store"]
