"""What a recovery pass reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class RecoveryResult:
    republished: int = 0
    reset: int = 0
    # Loaded, but not sent: they have no destination, or have used their attempts.
    skipped: int = 0
    # Made FAILED at the end of the pass: the skipped ones, and any such that phase 2 met.
    abandoned: int = 0
    # The error that each of these entries met, by id. They stay stale for a later pass.
    errors: Mapping[str, Exception] = field(default_factory=dict)
    # What ended the pass early. The counts say what it had recovered by then.
    error: Exception | None = None

    @property
    def recovered(self) -> int:
        return self.republished + self.reset

    @property
    def failed(self) -> int:
        return len(self.errors)

    def counts(self) -> dict[str, int]:
        names = ("republished", "reset", "skipped", "failed", "abandoned")
        return {name: getattr(self, name) for name in names}
