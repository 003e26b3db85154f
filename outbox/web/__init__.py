"""The HTTP server. It keeps no state, so any number can run."""

from outbox.web.app import create_app

__all__ = ["create_app"]
