"""One period as leader, from the grant of the lease to its release."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from outbox.leader.backend import Grant, LeaseBackend
from outbox.leader.candidacy import Candidacy
from outbox.leader.lease import (
    CURRENT,
    MAX_SLEEP_SECONDS,
    RENEW_AFTER,
    RETRY_AFTER,
    Lease,
    monotonic,
)
from outbox.leader.metrics import Reporter, counted_as_leading
from outbox.leader.options import ElectionOptions
from outbox.leader.outcomes import BackendError, Elected, LeaseLost, T, backend_call

log = logging.getLogger("outbox.leader")


class Leadership:
    """The caller must `close` it, which releases the lease."""

    def __init__(
        self,
        backend: LeaseBackend,
        options: ElectionOptions,
        report: Reporter,
        candidacy: Candidacy | None,
        grant: Grant,
        asked_at: float,
    ) -> None:
        self._backend = backend
        self._options = options
        self._report = report
        self._candidacy = candidacy
        self._grant = grant
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._lost_once = threading.Lock()
        self._refresher: threading.Thread | None = None
        self._started = False
        self._succeeded = False
        self._resigned = False
        self._start_lease(asked_at)

    def open(self) -> None:
        """Make sure that there is time left to act, and start renewing."""
        if monotonic() - self._asked_at > self._options.lease_time * RENEW_AFTER:
            self._confirm()
        if self._options.renew:
            threading.Thread(target=self._keep_renewed, name="outbox-lease", daemon=True).start()
        if self._candidacy:
            self._refresher = self._candidacy.keep_registered(self._closed)

    @contextmanager
    def acting(self) -> Iterator[Lease]:
        """Run the action in this block, where `current_lease()` returns its lease."""
        self._announce()
        began = monotonic()
        outer = CURRENT.get()
        try:
            self.lease.check()  # The process, or its event loop, may have stalled since the grant.
            self._started = True
            CURRENT.set(self.lease)
            with counted_as_leading(self.lease):
                yield self.lease
            self._succeeded = True
        except Exception:
            self._report("failed")
            raise
        finally:
            # `reset` would fail here: a web framework may leave the block in another context.
            CURRENT.set(outer)
            if self.lease.lost and not self._resigned:
                self._note_loss()
            # Renewal stops now, so the lease runs out even if the release never gets its turn.
            self._step_down()
            if self._started:
                self._report("body_duration", monotonic() - began)

    def resign(self) -> None:
        """Tell the action to stop. The slot stays taken until `close`, or until it expires."""
        self._resigned = not self.lease.lost
        self._step_down()

    def close(self) -> None:
        """Give the slot back. A failure here never replaces the action's own result."""
        if os.getpid() != self._pid:
            return  # A child that the action forked is unwinding. The lease is its parent's.
        self._step_down()
        if self._candidacy and self._started:
            # The outcome is stored before the release, so that it counts for the next winner.
            self._candidacy.try_register(self._succeeded)
        min_hold = self._options.min_hold if self._started else 0.0
        try:
            # A renewal may still be in flight. The backend refuses it once this has landed.
            with backend_call(f"release the lease {self._options.name!r}"):
                was_ours = self._backend.release(self._grant.holder, min_hold=min_hold)
        except BackendError as error:
            quiet = self._lost_once.locked() or not self._started
            level = logging.DEBUG if quiet else logging.WARNING
            log.log(level, "%s; it will expire by itself", error)
        else:
            if self._started and not was_ours:
                self._note_loss("the backend no longer had it under this owner")
        if self._refresher:
            self._refresher.join()  # A refresh in flight would undo a withdrawal that follows.

    def result(self, value: T) -> Elected[T]:
        return Elected(
            value,
            slot=self.lease.slot,
            fencing_number=self.lease.fencing_number,
            lost=self._lost_once.locked(),
        )

    def _step_down(self) -> None:
        self._closed.set()
        self.lease._end("it was released")

    def _start_lease(self, asked_at: float) -> None:
        self._asked_at = asked_at
        holder, lease_time = self._grant.holder, self._options.lease_time
        self.lease = Lease(self._backend, holder, lease_time=lease_time, asked_at=asked_at)

    def _confirm(self) -> None:
        # The grant was slow, as on a new connection. Nobody has seen the lease, so it may restart.
        name, asked_at = self._options.name, monotonic()
        with backend_call(f"confirm the lease {name!r}"):
            renewed = self._backend.renew(self._grant.holder, lease_time=self._options.lease_time)
        self._start_lease(asked_at)
        if not renewed or self.lease.lost:
            raise BackendError(
                f"the lease {name!r} ran out before the backend had answered: raise lease_time"
            )

    def _keep_renewed(self) -> None:
        """Renew until the lease ends. An error is retried for as long as the lease lasts."""
        lease_time = self._options.lease_time
        due = self._asked_at + lease_time * RENEW_AFTER
        while not self.lease._sleep(due - monotonic()):
            due = monotonic() + lease_time * RENEW_AFTER
            try:
                self.lease.extend()
            except LeaseLost:
                break
            except BackendError as error:
                log.debug("%s", error)
                due = monotonic() + min(lease_time * RETRY_AFTER, MAX_SLEEP_SECONDS)
        if not self._closed.is_set():
            self._note_loss()

    def _note_loss(self, reason: str | None = None) -> None:
        if self._lost_once.acquire(blocking=False):
            log.warning("%s", self.lease._loss(reason))
            self._report("lost")

    def _announce(self) -> None:
        holder, previous = self._grant.holder, self._grant.previous
        granted = (holder.name, holder.slot, holder.fencing_number)
        log.info("elected for %r: slot %d, fencing number %d", *granted)
        self._report("elected")
        if previous is None:
            return
        if previous.node != holder.node:
            self._report("ownership_change")
        if not previous.released:
            gap = holder.acquired_at - previous.renewed_at
            self._report("takeover_latency", gap.total_seconds())
