"""Brings a database of an older format to this release's."""

from outbox.migration.runner import convert_history, migrate

__all__ = ["convert_history", "migrate"]
