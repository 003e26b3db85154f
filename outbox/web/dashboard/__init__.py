"""The dashboard: server-rendered pages at `/` and under `/ui`. See docs/dashboard.md."""

from outbox.web.dashboard.routes import install

__all__ = ["install"]
