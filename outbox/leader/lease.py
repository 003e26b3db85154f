"""The holder's view of its lease, and the thread that renews it."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from outbox.errors import ConfigurationError
from outbox.leader.backend import Holder, LeaseBackend
from outbox.leader.errors import BackendError, LeaseLost, asking_backend
from outbox.leader.rules import Duration, positive_seconds, seconds

log = logging.getLogger("outbox.leader")

TRUSTED_SHARE = 0.9
RENEW_AFTER = 1 / 3
RETRY_AFTER = 1 / 20
LONGEST_SLEEP = 1.0

CURRENT: ContextVar["Lease | None"] = ContextVar("outbox.leader.lease", default=None)


def monotonic() -> float:
    """Read a clock that also runs while the machine is suspended, where there is one."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


class Lease:
    """What the running action knows of its lease. Safe to use from any thread."""

    def __init__(
        self, backend: LeaseBackend, holder: Holder, *, lease_time: float, asked_at: float
    ) -> None:
        self._backend = backend
        self._holder = holder
        self._lease_time = lease_time
        self._deadline = asked_at + lease_time * TRUSTED_SHARE
        self._reason: str | None = None
        self._ended = threading.Event()
        self._listeners: list[Callable[[], object]] = []
        # Re-entrant, because a signal handler may read `lost`.
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        return self._holder.name

    @property
    def node(self) -> str:
        return self._holder.node

    @property
    def slot(self) -> int:
        """Which of the election's slots this is, from 0."""
        return self._holder.slot

    @property
    def fencing_number(self) -> int:
        """Higher than that of every earlier acquisition of this name."""
        return self._holder.fencing_number

    @property
    def remaining(self) -> float:
        """Seconds until the lease counts as lost, unless it is renewed. Does no I/O."""
        with self._lock:
            return 0.0 if self._reason else max(0.0, self._deadline - monotonic())

    @property
    def lost(self) -> bool:
        """Whether the action must stop. Does no I/O, and never turns back to False."""
        return self.remaining == 0

    def check(self) -> None:
        """Raise `LeaseLost` if the lease is lost."""
        if self.lost:
            raise self._loss()

    def wait_lost(self, timeout: Duration) -> bool:
        """Sleep for `timeout`, or until the lease is lost. Return `lost`."""
        return self._sleep(seconds("timeout", timeout))

    def extend(self, duration: Duration | None = None) -> None:
        """Make the lease last at least `duration` from now: by default, the lease time.

        Raises `LeaseLost` if it is too late, or `BackendError`, which leaves the lease as it was.
        """
        length = self._lease_time if duration is None else positive_seconds("duration", duration)
        self.check()
        asked_at = monotonic()
        with asking_backend(f"renew the lease {self.name!r}"):
            renewed = self._backend.renew(self._holder, lease_time=length)
        if not renewed:
            self._end("the backend no longer has it under this owner")
        with self._lock:
            # An answer that comes after the deadline must not revive the lease.
            self.check()
            self._deadline = max(self._deadline, asked_at + length * TRUSTED_SHARE)

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} slot {self.slot} fencing number {self.fencing_number}>"

    def _loss(self) -> LeaseLost:
        reason = self._reason or "it was not renewed in time; check the backend or raise lease_time"
        return LeaseLost(f"the lease {self.name!r} is lost: {reason}")

    def _sleep(self, length: float) -> bool:
        until = monotonic() + length
        while (left := min(self.remaining, until - monotonic())) > 0:
            self._ended.wait(min(left, LONGEST_SLEEP))
        return self.lost

    def _end(self, reason: str) -> None:
        with self._lock:
            if not self.lost:
                self._reason = reason
            listeners, self._listeners = self._listeners, []
        self._ended.set()
        for listener in listeners:
            listener()

    def _on_end(self, listener: Callable[[], object]) -> None:
        """Call back, from any thread, if the lease ends before its deadline."""
        with self._lock:
            self._listeners.append(listener)


def keep_renewed(lease: Lease, *, lease_time: float, asked_at: float) -> None:
    """Renew until the lease ends. An error is retried for as long as the lease lasts."""
    due = asked_at + lease_time * RENEW_AFTER
    while not lease._sleep(due - monotonic()):
        due = monotonic() + lease_time * RENEW_AFTER
        try:
            lease.extend()
        except LeaseLost:
            return
        except BackendError as error:
            log.debug("%s", error)
            due = monotonic() + min(lease_time * RETRY_AFTER, LONGEST_SLEEP)


def current_lease() -> Lease:
    """Return the lease under which the calling code runs: the innermost, if there are several."""
    if (lease := CURRENT.get()) is None:
        raise ConfigurationError(
            "no lease is held here: call current_lease() inside an election's action, "
            "and hand the lease to any thread that the action starts"
        )
    return lease
