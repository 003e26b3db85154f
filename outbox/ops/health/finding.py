"""What one check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """A `problem` is a cause. What merely follows from one is a `warning`, or `skipped`."""

    check: str
    level: Literal["ok", "warning", "problem", "skipped"]
    message: str
    cause: str | None = None  # Scripts match this word, which docs/guides/operations.md lists.
    fix: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def warning(check: str, cause: str, message: str, fix: str) -> Finding:
    return Finding(check, "warning", message, cause, fix)


def problem(check: str, cause: str, message: str, fix: str) -> Finding:
    return Finding(check, "problem", message, cause, fix)


def skipped(check: str, needs: str) -> Finding:
    return Finding(check, "skipped", f"Not checked: it needs {needs}.")
