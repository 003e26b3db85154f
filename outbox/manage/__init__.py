"""All that an operator does: the one layer that the HTTP API, the CLI and the dashboard call."""

from outbox.manage.admin import Admin

__all__ = ["Admin"]
