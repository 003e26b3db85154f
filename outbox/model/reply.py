"""What came of sending one event to one endpoint once."""

from dataclasses import dataclass
from enum import StrEnum

MAX_EXCERPT = 1024
MAX_TRACEBACK = 8000  # A task's excerpt is the end of its traceback.
MAX_ERROR = 500


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # the endpoint failed: counts as an attempt and against its health
    DECLINED = "declined"  # the endpoint is well but did not take this event: counts as an attempt
    REJECTED = "rejected"  # can never succeed: fails for good
    GONE = "gone"  # 410: disables the endpoint and holds the delivery
    UNAVAILABLE = "unavailable"  # the fault is ours: costs the delivery nothing
    INTERRUPTED = "interrupted"  # started, but the process or its claim was lost


@dataclass(frozen=True, slots=True)
class Reply:
    outcome: Outcome
    # Safe for logs and Flower: never a secret, a URL, a payload or the receiver's own text.
    summary: str = ""
    # For `lastError` and the attempt: may quote the receiver or a handler, but never a secret.
    detail: str = ""
    status_code: int | None = None
    excerpt: str = ""  # the start of the response, at most MAX_EXCERPT bytes of it
    # Seconds. With FAILED the whole endpoint waits; with DECLINED this delivery alone.
    retry_after: float | None = None
    # The handler's transaction has stored the attempt and DONE.
    recorded: bool = False
    # It answers a batch of several events, so a failure need not be the fault of this one.
    is_shared: bool = False

    @property
    def error(self) -> str:
        detail = self.detail or self.excerpt.strip()
        return storable(f"{self.summary}: {detail}" if detail else self.summary)


def storable(error: str) -> str:
    """Cut to the limit, and with any lone surrogate spelled out, since BSON refuses those."""
    return error[:MAX_ERROR].encode(errors="backslashreplace").decode()
