"""The two-phase recovery of stale claims, under its short name. See docs/recovery.md."""

from outbox.recovery import *  # noqa: F403
from outbox.recovery import __all__ as __all__
