"""The holder's view of its lease, and the design that makes it safe.

A backend grants each slot of a name to one owner, until a time on the backend's clock. An owner
is unique to one acquisition, and each grant takes the name's next fencing number. Renewal and
release match both, so a holder that comes back late changes nothing.

Two clocks decide who leads, and they are never compared. The backend's clock says when another
node may take the slot. The holder's monotonic clock says when the holder must stop: it counts from
before the request was sent, and ends a tenth early. So the holder gives up before the backend
admits a successor, even if it was paused or cannot reach the backend. A loss is final.

No lease can stop a process that is paused between its check and its write. The protected resource
does that, by refusing a fencing number below the highest that it has seen.
"""

import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar

from outbox.errors import ConfigurationError
from outbox.leader.backend import Holder, LeaseBackend
from outbox.leader.options import positive_seconds
from outbox.leader.outcomes import LeaseLost, backend_call
from outbox.model.durations import Duration, to_seconds

# These three are shares of the lease time.
TRUSTED_SHARE = 0.9
RENEW_AFTER_SHARE = 1 / 3
RETRY_AFTER_SHARE = 1 / 20
MAX_SLEEP_SECONDS = 1.0

CURRENT: ContextVar["Lease | None"] = ContextVar("outbox.leader.lease", default=None)


def monotonic() -> float:
    """Read a clock that also runs while the machine is suspended, where there is one."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


class Lease:
    """The lease of a running action. Any thread may use it."""

    def __init__(
        self, backend: LeaseBackend, holder: Holder, *, lease_time: float, asked_at: float
    ) -> None:
        self._backend = backend
        self._holder = holder
        self._lease_time = lease_time
        self._deadline = asked_at + lease_time * TRUSTED_SHARE
        self._reason: str | None = None
        # A release or a refused renewal completes this, but the deadline does not.
        self._ended: Future[None] = Future()
        # The lock is re-entrant, because a signal handler may read `lost`.
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        return self._holder.name

    @property
    def node(self) -> str:
        return self._holder.node

    @property
    def slot(self) -> int:
        """The slot that this lease holds, counted from 0."""
        return self._holder.slot

    @property
    def fencing_number(self) -> int:
        """A number that is higher than that of every earlier acquisition of this name."""
        return self._holder.fencing_number

    @property
    def remaining(self) -> float:
        """The seconds until the lease is lost, unless it is renewed. Reading it does no I/O."""
        with self._lock:
            return 0.0 if self._reason else max(0.0, self._deadline - monotonic())

    @property
    def lost(self) -> bool:
        """Whether the action must stop. Reading it does no I/O, and a loss is final."""
        return self.remaining == 0

    def check(self) -> None:
        """Raise `LeaseLost` if the lease is lost."""
        if self.lost:
            raise self._loss()

    def wait_lost(self, timeout: Duration) -> bool:
        """Sleep for `timeout`, or until the lease is lost. Return `lost`."""
        return self._sleep(to_seconds(timeout, "timeout"))

    def extend(self, duration: Duration | None = None) -> None:
        """Make the lease last at least `duration` from now: by default, the lease time.

        Raises `LeaseLost` if it is too late, or `BackendError`, which leaves the lease as it was.
        """
        length = self._lease_time if duration is None else positive_seconds("duration", duration)
        self.check()
        asked_at = monotonic()
        with backend_call(f"renew the lease {self.name!r}"):
            renewed = self._backend.renew(self._holder, lease_time=length)
        if not renewed:
            self._end("the backend no longer has it under this owner")
        with self._lock:
            # An answer that comes after the deadline must not revive the lease.
            self.check()
            self._deadline = max(self._deadline, asked_at + length * TRUSTED_SHARE)

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} slot {self.slot} fencing number {self.fencing_number}>"

    def _loss(self, reason: str | None = None) -> LeaseLost:
        late = "it was not renewed in time; check the backend or raise lease_time"
        return LeaseLost(f"the lease {self.name!r} is lost: {reason or self._reason or late}")

    def _sleep(self, length: float) -> bool:
        until = monotonic() + length
        while (left := min(self.remaining, until - monotonic())) > 0:
            with suppress(TimeoutError):
                self._ended.result(min(left, MAX_SLEEP_SECONDS))
        return self.lost

    def _end(self, reason: str) -> None:
        with self._lock:
            if not self.lost:
                self._reason = reason
            if not self._ended.done():
                self._ended.set_result(None)


def current_lease() -> Lease:
    """Return the lease under which the calling code runs: the innermost, if there are several."""
    if (lease := CURRENT.get()) is None:
        raise ConfigurationError(
            "no lease is held here: call current_lease() inside an election's action, "
            "and hand the lease to any thread that the action starts"
        )
    return lease
