"""The two-phase recovery of stale claims, unless the application has a `recovery` of its own."""

from outbox.entry_points import step_aside

if not step_aside(__name__):
    from outbox.recovery import *  # noqa: F403
    from outbox.recovery import __all__ as __all__
